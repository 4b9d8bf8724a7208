"""Sends environments, and tries them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from tunery.schemas.environments import Trial
from tunery.schemas.files import File
from tunery.sdk.files import ColumnNames, Rows
from tunery.sdk.grader_source import GraderLike
from tunery.sdk.grader_source.folders import folder_files, imported_files
from tunery.sdk.grader_source.sending import sendable, with_bundle
from tunery.sdk.grader_source.wire import text_of
from tunery.sdk.helpers.uploads import Uploads
from tunery.sdk.transport.plans import Plan

MAIN_FILE = "environment.py"


@dataclass(frozen=True)
class Environment:
    """`where` is a Python file, a folder with an `environment.py`, a service's URL, or "endpoint:NAME"."""

    where: str | os.PathLike[str]
    _: KW_ONLY
    max_turns: int | None = None
    max_seconds: float | None = None


# An `Environment`, its `where` alone, or the wire form.
EnvironmentLike = Environment | str | os.PathLike[str] | Mapping[str, Any]


def sendable_environment(environment: EnvironmentLike | None) -> Plan[dict[str, Any] | None]:
    if environment is None or isinstance(environment, Mapping):
        return None if environment is None else dict(environment)
    given = environment if isinstance(environment, Environment) else Environment(environment)
    limits = {name: value for name in ("max_turns", "max_seconds") if (value := getattr(given, name)) is not None}
    if (where := os.fspath(given.where)).startswith(("http://", "https://")):
        return {"type": "http", "url": where, **limits}
    if where.startswith("endpoint:"):
        return {"type": "http", "endpoint": where.removeprefix("endpoint:"), **limits}
    source = text_of(path / MAIN_FILE if (path := Path(where)).is_dir() else path, "environment")
    files = folder_files(path, MAIN_FILE) if path.is_dir() else imported_files(source, path.parent)
    wire = {"type": "python", "name": path.resolve().stem, "source": source, "bundle": files or None, **limits}
    return (yield from with_bundle(wire))


def try_environment(
    environment: EnvironmentLike,
    data: Rows | File,
    *,
    row: int = 1,
    model: str | None = None,
    calls: Sequence[Mapping[str, Any]] = (),
    answer: str = "",
    grader: GraderLike | None = None,
    max_completion_tokens: int = 256,
    columns: ColumnNames | None = None,
) -> Plan[Trial]:
    """Play one episode: by `model`, or from `calls`, each `{"name": ..., "arguments": {...}}`, and `answer`."""
    body = {"environment": (yield from sendable_environment(environment)), "grader": (yield from sendable(grader))}
    play = {
        "row": row,
        "model": model,
        "calls": calls,
        "answer": answer,
        "max_completion_tokens": max_completion_tokens,
    }
    return (yield from Uploads(columns).lent(Trial, "/environments/try", body | play, data))
