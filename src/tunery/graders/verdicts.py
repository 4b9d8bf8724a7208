"""A judge model's verdict, `{"reason": ..., "result": ...}`: the JSON schema that asks for it, and its parser."""

import json
import math
from typing import Any

from tunery.families.formats.chat_format import END_THINK
from tunery.graders.text_checks import normalise, unfenced
from tunery.graders.variables import as_text
from tunery.schemas.calls import CallReply, Expected

MAX_REASON_CHARACTERS = 2000


def schema(expected: Expected) -> dict[str, Any]:
    """Return a verdict's JSON schema, for a judge that Tunery serves, which may be too small to write JSON unaided."""
    result: dict[str, Any] = {"enum": expected.labels} if expected.labels else {"type": "number"}
    if expected.count:
        result = {"type": "array", "items": result, "minItems": expected.count, "maxItems": expected.count}
    properties = {"reason": {"type": "string", "maxLength": 300}, "result": result}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def read(text: str, expected: Expected) -> CallReply | None:
    """Parse a judge's reply, or return None if it holds no verdict of the expected form.

    Text around the JSON is not searched for a verdict, since it may quote the answer being judged.
    """
    text = unfenced(text.rpartition(END_THINK)[2])
    try:
        reply = json.loads(text)
    except (ValueError, RecursionError):
        reply = text  # a label may come bare
    fields = reply if isinstance(reply, dict) else {"result": reply}
    result = fields.get("result")
    reason = as_text(fields.get("reason") or fields.get("steps") or "")[:MAX_REASON_CHARACTERS]
    reason = reason.encode(errors="replace").decode()
    if expected.labels:
        for label in expected.labels:
            if normalise(label) == normalise(str(result)):
                return CallReply(text=reason, label=label)
        return None
    numbers = [number(value) for value in (result if isinstance(result, list) else [result])]
    if len(numbers) != (expected.count or 1) or None in numbers:
        return None
    return CallReply(text=reason, numbers=numbers)


def number(value: Any) -> float | None:
    """Return the value as a finite float, or None if it is not one."""
    try:
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return parsed if math.isfinite(parsed) else None
