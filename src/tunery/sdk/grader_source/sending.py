"""Uploads the files that graders and environments bring."""

import io
from collections.abc import Mapping
from typing import Any

from tunery.schemas.saved import Bundle
from tunery.sdk.grader_source.folders import write_zip
from tunery.sdk.grader_source.wire import GraderLike, wire_grader
from tunery.sdk.transport.plans import Plan, Request, fetch


def sendable(grader: GraderLike | None) -> Plan[dict[str, Any] | None]:
    """The wire form, with its files uploaded and their requirements installed."""
    if grader is None:
        return None
    wire = wire_grader(grader)
    parts = wire.get("graders")
    for part in parts.values() if wire.get("type") == "multi" and isinstance(parts, dict) else [wire]:
        yield from with_bundle(part)
    return wire


def sendable_each(graders: Mapping[str, GraderLike] | None) -> Plan[dict[str, object]]:
    sent: dict[str, object] = {}
    for name, grader in (graders or {}).items():
        sent[name] = yield from sendable(grader)
    return sent


def with_bundle(wire: dict[str, Any]) -> Plan[dict[str, Any]]:
    """Puts an id in the place of its `bundle`'s files."""
    if isinstance(wire.get("bundle"), dict):
        write_zip(wire["bundle"], content := io.BytesIO())
        upload = Request("POST", "/graders/bundles", files={"file": ("grader.zip", content)}, creates=True)
        wire["bundle"] = (yield from fetch(Bundle, upload)).id
    return wire
