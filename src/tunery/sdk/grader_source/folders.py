"""Finds the files that must be uploaded with a grader or an environment, and zips them."""

import ast
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from tunery.schemas.saved import MAX_BUNDLE_BYTES, MAX_BUNDLE_FILES
from tunery.sdk.errors import TuneryError

MAIN_FILE = "grader.py"


def folder_files(folder: Path, main: str = MAIN_FILE) -> dict[str, Path]:
    """Return the folder's files by their relative names.

    This leaves out hidden files (which may hold secrets), caches, virtual environments, and `main`, whose source is
    sent separately.
    """
    files: dict[str, Path] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and name != "__pycache__" and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        for name in names:
            path = Path(parent, name)
            if not name.startswith(".") and path.is_file() and path != folder / main:
                files[path.relative_to(folder).as_posix()] = path
        if len(files) > MAX_BUNDLE_FILES:
            raise TuneryError(
                f"{folder} has more than {MAX_BUNDLE_FILES:,} files. Use a folder with only what is needed."
            )
    return files


def imported_files(source: str, folder: Path) -> dict[str, Path]:
    """Return the modules and packages in `folder` that `source` imports, directly or through one another."""
    files: dict[str, Path] = {}
    sources_to_scan: list[str | bytes] = [source]
    while sources_to_scan:
        for module in _imports(sources_to_scan.pop()):
            paths = [folder / f"{module.replace('.', '/')}.py"]
            package = folder / module.partition(".")[0]
            if (package / "__init__.py").is_file():
                paths += package.rglob("*.py")
            for path in paths:
                name = path.relative_to(folder).as_posix()
                if name not in files and path.is_file():
                    files[name] = path
                    sources_to_scan.append(path.read_bytes())
    return files


def write_zip(files: Mapping[str, Path], target: IO[bytes]) -> None:
    """Zip the files into `target`. The same files always give the same bytes, so the server recognises a repeat."""
    if sum(path.stat().st_size for path in files.values()) > MAX_BUNDLE_BYTES:
        raise TuneryError(f"The files of the grader or environment hold more than {MAX_BUNDLE_BYTES // 2**20} MB.")
    with zipfile.ZipFile(target, "w") as archive:
        for name, path in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)


def _imports(source: str | bytes) -> set[str]:
    """Return the names of the modules that `source` may be importing, leaving out relative imports."""
    names = set()
    with suppress(SyntaxError, ValueError):  # The server's sandbox reports where the source is malformed.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names
