"""A file of a kind that is not read is named for what it is."""

import bz2
import gzip
import io
import pickle
import tarfile
import zipfile

import pytest

from tests.support.reading import items, refusal

BINARY = bytes(range(256))


def zipped(entry):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(entry, "<a/>")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("cases.pdf", b"%PDF-1.7\n%" + BINARY, "a PDF"),
        ("renamed.csv", b"%PDF-1.4\nall of this is text\n", "a PDF"),
        ("cases.pdf.gz", gzip.compress(b"%PDF-1.7\n", mtime=0), "a PDF"),
        ("cases.rtf", rb"{\rtf1\ansi Hello}", "an RTF document"),
        ("cases.jsonl", b"\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        ("scan.png", b"\x89PNG\r\n\x1a\n" + BINARY, "an image"),
        ("scan.jpg", b"\xff\xd8\xff\xe0" + BINARY, "an image"),
        ("scan.webp", b"RIFF\n\1\0\0WEBP" + BINARY, "an image"),
        ("scan.heic", b"\0\0\0\x18ftypheic" + BINARY, "an image"),
        ("call.mp4", b"\0\0\0\x18ftypisom" + BINARY, "a recording"),
        ("cases.xls", b"\xd0\xcf\x11\xe0" + BINARY, "an .xls workbook"),
        ("cases.doc", b"\xd0\xcf\x11\xe0" + BINARY, "a Word document"),
        ("cases.docx", zipped("word/document.xml"), "a Word document"),
        ("cases.ods", zipped("META-INF/manifest.xml"), "an OpenDocument file"),
        ("cases.bz2", bz2.compress(b"prompt\na\n", 1), "compressed with bzip2"),
        ("cases.tar", tarfile.TarInfo("cases.csv").tobuf(), "a tar archive"),
        ("cases.pkl", pickle.dumps([{"prompt": "Why?"}]), "not a kind of file that Tunery reads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_refusal_names_the_kind_of_file(name, content, kind):
    assert refusal(content, name).startswith(f"file: {kind}")


@pytest.mark.parametrize("first_column", ["ID3", "RIFF", "GIF", "%PDF", "II"])
def test_a_table_that_starts_like_another_format_is_read(first_column):
    assert items(f"{first_column},prompt\n1,Why?\n", "cases.csv")[0]["prompt"] == "Why?"
