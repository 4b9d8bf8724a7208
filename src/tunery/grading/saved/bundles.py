"""Bundles: folders of code and data that a tenant uploads as a zip, for a Python grader or an environment.

The packages in a folder's requirements.txt are installed once, at upload, and stored with it. So no job waits for them
to install, or sees their versions change.
"""

import io
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO

from packaging.requirements import InvalidRequirement, Requirement

from tunery.core import slow_work
from tunery.core.blobs import content_hash
from tunery.core.checked_blobs import is_whole
from tunery.core.errors import ApiError
from tunery.core.ids import digest
from tunery.core.platform import Platform
from tunery.graders.sandbox.loading import PACKAGES
from tunery.schemas.base import InvalidInputError
from tunery.schemas.environments import AnyEnvironment
from tunery.schemas.graders import AnyGrader, Source, singles
from tunery.schemas.saved import MAX_BUNDLE_BYTES, MAX_BUNDLE_FILES, Bundle

MAX_REQUIREMENTS = 50
MAX_INSTALLED_BYTES = 1024**3
INSTALL_SECONDS = 480
MEASURE_SECONDS = 1.0
_PIP = "tunery.grading.saved.pip_without_builds"
_ARCHIVE_SUFFIX = r"\.(whl|zip|tar|tgz|tbz|txz|tlz|gz|bz2|xz|lz|lzma)\b"


def blob_key(tenant_id: str, bundle_id: str) -> str:
    return f"tenants/{tenant_id}/bundles/{bundle_id}/content"


def input_keys(
    tenant_id: str, *graders: AnyGrader | None, environments: Iterable[AnyEnvironment | None] = ()
) -> dict[str, str]:
    """Return the blob key of each bundle that the graders and environments use, by the bundle's id."""
    ids = [part.bundle for part in [*singles(*graders), *environments] if isinstance(part, Source) and part.bundle]
    return {bundle_id: blob_key(tenant_id, bundle_id) for bundle_id in ids}


def exists(platform: Platform, tenant_id: str, bundle_id: str) -> bool:
    key = blob_key(tenant_id, bundle_id)
    return key in platform.blobs.keys(key.removesuffix("content"))


def create_bundle(platform: Platform, tenant_id: str, content: IO[bytes], parent: Path) -> Bundle:
    """Store an uploaded zip with its requirements installed, using `parent` for temporary files.

    The bundle's id is a hash of the content, so the same folder is never installed twice.
    """
    if content.seek(0, io.SEEK_END) > MAX_BUNDLE_BYTES + 2**20:
        raise ApiError(413, f"A grader's folder may hold at most {MAX_BUNDLE_BYTES // 2**20} MB.", "file")
    bundle = Bundle(id=f"bundle-{digest(tenant_id + content_hash(content))[:32]}")
    if exists(platform, tenant_id, bundle.id) and is_whole(platform.blobs, blob_key(tenant_id, bundle.id)):
        return bundle
    with tempfile.TemporaryDirectory(dir=parent) as scratch, tempfile.TemporaryFile(dir=parent) as packed:
        folder = Path(scratch)
        _unpack(content, folder)
        if requirements := _requirements(folder / "requirements.txt"):
            _install(requirements, folder / PACKAGES, platform.settings.package_index, platform.disk.require_room)
        _require_within(MAX_INSTALLED_BYTES, folder)
        files = [path for path in folder.rglob("*") if path.is_file()]
        with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
            for path in slow_work.paced(files):
                archive.write(path, path.relative_to(folder))
        platform.disk.require_room(stored=packed.tell())
        packed.seek(0)
        platform.blobs.put(blob_key(tenant_id, bundle.id), packed)
    return bundle


def _unpack(content: IO[bytes], folder: Path) -> None:
    """Extract an untrusted zip into `folder`.

    Checking its listing is enough: `zipfile` makes no links, and reads no more of a member than its declared size.
    """
    try:
        with zipfile.ZipFile(content) as archive:
            members = archive.infolist()
            if len(members) > MAX_BUNDLE_FILES or sum(member.file_size for member in members) > MAX_BUNDLE_BYTES:
                raise ValueError(f"it may hold at most {MAX_BUNDLE_FILES:,} files and {MAX_BUNDLE_BYTES // 2**20} MB")
            for member in members:
                path = PurePosixPath(member.filename)
                if len(path.parts) > 32:
                    raise ValueError("its folders may be nested at most 32 deep")
                if path.is_absolute() or {"..", PACKAGES} & set(path.parts):
                    raise ValueError(f"{member.filename!r:.200} is not a path inside the folder")
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("its files must be stored or deflated")
            archive.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InvalidInputError(f"file: not a usable zip of a grader's folder: {cause}", "file") from None


def _requirements(path: Path) -> list[str]:
    """Read a requirements.txt of names and versions only. An option or a URL would let a tenant steer our pip."""
    try:
        lines = path.read_text("utf-8-sig").splitlines() if path.is_file() else []
    except UnicodeDecodeError:
        raise InvalidInputError("requirements.txt is not UTF-8 text. Save it as UTF-8.", "file") from None
    requirements = []
    for number, line in enumerate(lines, start=1):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        try:
            requirement = Requirement(text) if len(text) <= 300 else None
        except (InvalidRequirement, RecursionError):
            requirement = None
        # pip treats a name that ends in an archive's suffix as a path.
        if not requirement or requirement.url or re.search(_ARCHIVE_SUFFIX, text, re.I):
            raise InvalidInputError(
                f"requirements.txt, line {number}: {text!r:.100} is not a package. "
                "Write a name with an optional version, as in rapidfuzz==3.10.1. Options, paths and URLs are refused.",
                "file",
            )
        requirements.append(str(requirement))
        if len(requirements) > MAX_REQUIREMENTS:
            raise InvalidInputError(f"requirements.txt may list at most {MAX_REQUIREMENTS} packages.", "file")
    return requirements


def _require_within(max_bytes: int, *folders: Path) -> None:
    """Raise if the folders' files add up to more than `max_bytes`. Files may come and go while they are counted."""
    size = 0
    for parent, _, names in slow_work.paced(chain.from_iterable(map(os.walk, folders))):
        for name in names:
            with suppress(FileNotFoundError):
                size += Path(parent, name).lstat().st_size
    if size > max_bytes:
        raise InvalidInputError("requirements.txt: its packages take more than 1 GB. Use an http grader.", "file")


def _install(requirements: list[str], target: Path, index: str | None, require_room: Callable[[], None]) -> None:
    """Install wheels into `target`. Building a source package would run its code outside the sandbox."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TUNERY_")}
    if index:  # passed in a variable and not as an argument, because its URL may hold a password
        environment = {name: value for name, value in environment.items() if not re.match("PIP_.*(INDEX|LINKS)", name)}
        environment |= {"PIP_INDEX_URL": index, "PIP_CONFIG_FILE": os.devnull}
    options = ["--only-binary=:all:", "--no-compile", "--no-input", "--quiet", "--disable-pip-version-check"]
    options.append("--no-cache-dir")  # a cache would keep tenants' downloads outside their quotas
    command = [sys.executable, "-I", "-m", _PIP, "install", *options, f"--target={target}", "--", *requirements]
    target.mkdir()
    status, complaints = _run_pip(command, target, environment, require_room)
    if status:
        errors = " ".join(
            line.removeprefix("ERROR: ")[:300] for line in complaints.splitlines() if line.startswith("ERROR")
        )
        redacted = re.sub(r"\w+://\S+", "the index", errors)[:1000]
        raise InvalidInputError(
            f"requirements.txt cannot be installed as wheels from the operator's index. {redacted}", "file"
        )


def _run_pip(
    command: list[str], folder: Path, environment: dict[str, str], require_room: Callable[[], None]
) -> tuple[int, str]:
    """Return pip's exit status and standard error. It is killed if it takes too much time or disk, or the work ends."""
    work = slow_work.current()
    deadline = time.monotonic() + INSTALL_SECONDS
    measure_at = 0.0
    # A killed pip leaves its temporary files, so they go into a folder that is removed.
    with (
        tempfile.TemporaryDirectory(dir=folder.parent.parent) as temporary,
        subprocess.Popen(
            command,
            cwd=folder,
            env=environment | {"TMPDIR": temporary},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as pip,
    ):
        try:
            while time.monotonic() < deadline:
                work.watch(pip.pid)
                require_room()
                if time.monotonic() > measure_at:
                    _require_within(2 * MAX_INSTALLED_BYTES, folder, Path(temporary))  # the wheels, and their files
                    measure_at = time.monotonic() + MEASURE_SECONDS
                with suppress(subprocess.TimeoutExpired):
                    _, complaints = pip.communicate(timeout=slow_work.POLL_SECONDS)
                    return pip.returncode, complaints
        finally:
            pip.kill()
    raise InvalidInputError(f"requirements.txt: installing took more than {INSTALL_SECONDS} seconds.", "file")
