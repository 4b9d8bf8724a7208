"""Downloads the weights of an adapter or a deployment into a folder."""

import io
import os
import shutil
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from tunery.sdk.errors import TuneryError, UnreachableError
from tunery.sdk.transport.plans import Plan, Request

CUT_SHORT = "The download was cut short, and nothing was saved. Try again."


def download_folder(path: str, folder: str | os.PathLike[str]) -> Plan[Path]:
    """Download the tar archive at the route `path`, and unpack it into `folder`. A failure leaves no file there.

    The archive is spooled in that folder, because a model may not fit in /tmp.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as archive:
        request = Request("GET", path, save_to=archive)
        try:
            yield request
        except UnreachableError:
            if not archive.tell():
                raise
            # The server breaks a download off when it finds the weights damaged, and says so when it is asked again.
            archive.seek(0)
            archive.truncate()
            yield request
        _unpack(archive, Path(folder))
    return Path(folder)


def _unpack(archive: IO[bytes], folder: Path) -> None:
    size = archive.tell()
    archive.seek(0)
    with ExitStack() as on_failure:
        try:
            with tarfile.open(fileobj=archive) as tar:
                for member in tar:
                    path = folder / Path(member.name).name
                    with path.open("xb") as file:
                        on_failure.callback(path.unlink)
                        shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), file)
                # A tar ends with two empty blocks. `tarfile` takes one that was cut between two files for whole.
                if size < tar.offset + 2 * tarfile.BLOCKSIZE:
                    raise TuneryError(CUT_SHORT)
        except tarfile.ReadError:
            raise TuneryError(CUT_SHORT) from None
        on_failure.pop_all()
