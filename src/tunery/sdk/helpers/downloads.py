"""Downloads the weights of an adapter or a deployment into a folder."""

import io
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from tunery.sdk.transport.plans import Plan, Request


def download_folder(path: str, folder: str | os.PathLike[str]) -> Plan[Path]:
    """Download the tar archive at the route `path`, and unpack it into `folder`.

    The archive is spooled in that folder, because a model may not fit in /tmp.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as archive:
        yield Request("GET", path, save_to=archive)
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            for member in tar:
                with Path(folder, Path(member.name).name).open("xb") as file:
                    shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), file)
    return Path(folder)
