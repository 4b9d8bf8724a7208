"""The form of a judge's reply: how it is asked for, and how it is read."""

import json
import math
from typing import Any

from tunery.answers import END_THINK
from tunery.graders.strict import normal, unfenced
from tunery.schemas.calls import CallReply, Expected

MAX_REASON_CHARACTERS = 2000


def schema(expected: Expected) -> dict[str, Any]:
    """For a judge that Tunery serves, which may be too small to write JSON unaided."""
    result: dict[str, Any] = {"enum": expected.labels} if expected.labels else {"type": "number"}
    if expected.count:
        result = {"type": "array", "items": result, "minItems": expected.count, "maxItems": expected.count}
    properties = {"reason": {"type": "string", "maxLength": 300}, "result": result}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def read(text: str, expected: Expected) -> CallReply | None:
    """None if it holds no verdict. Text around the JSON is not searched, since it may quote the answer being judged."""
    text = unfenced(text.rpartition(END_THINK)[2])
    try:
        reply = json.loads(text)
    except (ValueError, RecursionError):
        reply = text  # a label may come bare
    fields = reply if isinstance(reply, dict) else {"result": reply}
    result, reasons = fields.get("result"), fields.get("reason") or fields.get("steps") or ""
    reason = (reasons if isinstance(reasons, str) else json.dumps(reasons, ensure_ascii=False))[:MAX_REASON_CHARACTERS]
    reason = reason.encode(errors="replace").decode()
    if expected.labels:
        label = next((each for each in expected.labels if normal(each) == normal(str(result))), None)
        return None if label is None else CallReply(text=reason, label=label)
    numbers = [number(each) for each in (result if isinstance(result, list) else [result])]
    return (
        CallReply(text=reason, numbers=numbers)
        if len(numbers) == (expected.count or 1) and None not in numbers
        else None
    )


def number(value: Any) -> float | None:
    try:
        return found if math.isfinite(found := float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None
