"""Names the kinds of file that people bring and that are not read, and says what to do with each."""

import codecs
import re
from collections.abc import Iterable

from tunery.datasets.records import RecordError

_UNPACK = "Unpack it, or compress it with gzip."
_COPY = "not a dataset. Put its prompts in a spreadsheet, one in each row, and save that as .xlsx or CSV."
_ONLY_TEXT = "not a dataset. Tunery trains on text: upload a spreadsheet or a JSONL file with one prompt in each row."
_SAVE = "Save it as .xlsx or CSV."

# Each key is a pattern for the file's first bytes.
_BY_FIRST_BYTES = {
    rb"%PDF-\d": f"a PDF, {_COPY}",
    rb"\{\\rtf": f"an RTF document, {_COPY}",
    rb"(?i:<!doctype html|<html)": "a web page, not a dataset. Download the data itself, or save its table as CSV.",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|\0\0\0.ftyp(hei|mif|avi)": f"an image, {_ONLY_TEXT}",
    rb"ID3[\2-\4]|OggS\0|RIFF....(WAVE|AVI )|\0\0\0.ftyp": f"a recording of sound or video, {_ONLY_TEXT}",
    rb"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password. Save it as .xlsx with no password, or as CSV.",
    rb"SQLite format 3\0": "a SQLite database. Export the table as CSV.",
    rb"BZh\d1AY": f"compressed with bzip2. {_UNPACK}",
    rb"\xfd7zXZ": f"compressed with xz. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with zstd. {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it, and upload the dataset that it holds.",
    rb".{257}ustar(\0| +\0)": "a tar archive. Unpack it, and upload the dataset that it holds.",
    rb"\x1f\x8b": "compressed with gzip twice. Unpack it once.",
    rb"\xff\xff\xff\xff|ARROW1\0": "an Arrow file, as `save_to_disk` writes. Save the dataset with `to_parquet`.",
}
# Old Office files all start as an .xls workbook does, so only their names tell them apart.
_OLD_OFFICE = {".doc": f"a Word document, {_COPY}", ".ppt": f"a PowerPoint presentation, {_COPY}"}
# These are zip files. Each key is the name of an entry that only such a file has.
_BY_ZIP_ENTRY = {
    "word/document.xml": _OLD_OFFICE[".doc"],
    "ppt/presentation.xml": _OLD_OFFICE[".ppt"],
    "xl/workbook.bin": f"an .xlsb workbook. {_SAVE}",
    "META-INF/manifest.xml": f"an OpenDocument file, such as .ods. {_SAVE}",
    "Index/Document.iwa": "a Numbers, Pages or Keynote file. Export its table as .xlsx or CSV.",
}


def refuse_by_first_bytes(start: bytes, suffix: str) -> None:
    """Raise if a file that starts with these bytes is of a kind that is not read. `suffix` is that of its name."""
    if start.startswith(b"\xd0\xcf\x11\xe0") and suffix in _OLD_OFFICE:
        raise RecordError(0, _OLD_OFFICE[suffix])
    for pattern, problem in _BY_FIRST_BYTES.items():
        if re.match(pattern, start, re.DOTALL):
            raise RecordError(0, problem)


def refuse_binary(start: bytes) -> None:
    """Raise if a file of no known kind, which starts with these bytes, is not text. UTF-16 gets its own advice."""
    if not start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and _is_binary(start):
        raise RecordError(0, "not a kind of file that Tunery reads. Save its rows as CSV, .xlsx, JSONL or Parquet.")


def refuse_by_zip_entries(names: Iterable[str]) -> None:
    """Raise unless a zip file whose entries have these names is an .xlsx workbook."""
    is_workbook = False
    for name in names:
        if name in _BY_ZIP_ENTRY:
            raise RecordError(0, _BY_ZIP_ENTRY[name])
        is_workbook |= name.startswith("xl/")
    if not is_workbook:
        raise RecordError(0, "a zip file, but not an .xlsx workbook. Unpack it, and upload the dataset that it holds.")


def _is_binary(start: bytes) -> bool:
    """Return whether bytes are not UTF-8 and have control characters too, which text in other encodings lacks."""
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)  # the last character may have been cut short
    except UnicodeDecodeError:
        return re.search(rb"[\x01-\x08]", start) is not None
    return False
