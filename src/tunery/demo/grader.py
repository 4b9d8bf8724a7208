"""Scores a parcel booking field by field. This whole file is uploaded as the grader."""

import json
import re
from typing import Any


def grade(sample: dict[str, Any], item: dict[str, Any]) -> float:
    """Return 1 for the exact booking as JSON, and otherwise partial credit for its form and for each field."""
    answer = sample["output_text"].strip()
    booking = item["booking"]
    if sample["output_json"] == booking:
        return 1.0
    # Partial credit lets a model improve even if none of its answers is wholly right yet.
    score = 0.05 * answer.startswith("{") + 0.15 * isinstance(sample["output_json"], dict)
    for field, value in booking.items():
        values = re.findall(rf'"{field}"\s*:\s*("[^"]*"|[^\s,}}]+)', answer)
        score += 0.05 * (len(values) == 1) + 0.1 * (str(value) in answer) + 0.15 * (values == [json.dumps(value)])
    return float(score)
