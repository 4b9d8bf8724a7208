"""The files that travel with a grader."""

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
    """All but hidden files, which may hold secrets, caches, environments, and the source that is sent apart."""
    files: dict[str, Path] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            n
            for n in folders
            if not n.startswith(".") and n != "__pycache__" and not Path(parent, n, "pyvenv.cfg").exists()
        ]
        paths = [Path(parent, name) for name in names if not name.startswith(".")]
        files |= {
            path.relative_to(folder).as_posix(): path for path in paths if path.is_file() and path != folder / main
        }
        if len(files) > MAX_BUNDLE_FILES:
            raise TuneryError(
                f"{folder} has more than {MAX_BUNDLE_FILES:,} files. Give the grader a folder of its own."
            )
    return files


def imported_files(source: str, folder: Path) -> dict[str, Path]:
    """The modules and packages beside a file that it imports, and those that they import."""
    files: dict[str, Path] = {}
    waiting: list[str | bytes] = [source]
    while waiting:
        for module in _imports(waiting.pop()):
            paths, package = [folder / f"{module.replace('.', '/')}.py"], folder / module.partition(".")[0]
            paths += package.rglob("*.py") if (package / "__init__.py").is_file() else []
            found = {path.relative_to(folder).as_posix(): path for path in paths}
            new = {key: path for key, path in found.items() if key not in files and path.is_file()}
            files |= new
            waiting += [path.read_bytes() for path in new.values()]
    return files


def write_zip(files: Mapping[str, Path], target: IO[bytes]) -> None:
    """The same files give the same bytes, which the server knows again."""
    if sum(path.stat().st_size for path in files.values()) > MAX_BUNDLE_BYTES:
        raise TuneryError(f"The grader's files hold more than {MAX_BUNDLE_BYTES // 2**20} MB.")
    with zipfile.ZipFile(target, "w") as archive:
        for name, path in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), path.read_bytes(), zipfile.ZIP_DEFLATED)


def _imports(source: str | bytes) -> set[str]:
    names = set()
    with suppress(SyntaxError, ValueError):  # the sandbox says where
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names
