"""Prepares graders and environments for a request, by uploading the files that they need as a zipped bundle."""

import io
from collections.abc import Mapping
from typing import Any

from tunery.schemas.saved import Bundle
from tunery.sdk.grader_source.folders import write_zip
from tunery.sdk.grader_source.wire import GraderLike, wire_grader
from tunery.sdk.transport.plans import Plan, Request, fetch


def prepare_grader(grader: GraderLike | None) -> Plan[dict[str, Any] | None]:
    """Return the grader's wire form (its JSON in the API), once its files are uploaded.

    The server installs the files' requirements during the upload.
    """
    if grader is None:
        return None
    wire = wire_grader(grader)
    is_multi = wire.get("type") == "multi" and isinstance(wire.get("graders"), dict)
    for part in wire["graders"].values() if is_multi else [wire]:
        yield from upload_bundle(part)
    return wire


def prepare_graders(graders: Mapping[str, GraderLike] | None) -> Plan[dict[str, object]]:
    """Prepare each of several named graders, such as an evaluation's guard rails."""
    prepared: dict[str, object] = {}
    for name, grader in (graders or {}).items():
        prepared[name] = yield from prepare_grader(grader)
    return prepared


def upload_bundle(wire: dict[str, Any]) -> Plan[dict[str, Any]]:
    """Upload the files in `wire["bundle"]`, if there are any, and replace them there with the bundle's id."""
    if isinstance(wire.get("bundle"), dict):
        content = io.BytesIO()
        write_zip(wire["bundle"], content)
        upload = Request("POST", "/graders/bundles", files={"file": ("grader.zip", content)}, creates=True)
        wire["bundle"] = (yield from fetch(Bundle, upload)).id
    return wire
