"""Turns a record into an item: the checked row that a job trains on and a grader receives."""

import math
import re
from typing import Any

from tunery.datasets.conversations import conversation_problems
from tunery.datasets.layouts import answers, padding
from tunery.datasets.layouts.fields import Fields
from tunery.datasets.layouts.left_out import check_left_out
from tunery.datasets.layouts.logs import TOOL_FIELDS
from tunery.datasets.layouts.plain import plain_item
from tunery.datasets.layouts.prompts import Opening, find_opening
from tunery.datasets.layouts.totals import totals_label
from tunery.datasets.layouts.turns import STAND_IN_QUESTION, is_turn, transposed
from tunery.datasets.records import EXAMPLE, RecordError, upload_with
from tunery.datasets.tool_definitions import offered_tools
from tunery.schemas.datasets import Columns, Dataset

MAX_PROBLEMS = 20
_NO_COLUMNS = Columns()
_TOOL_KEYS = ("tools", "functions")
_TO_SKIP = f"To leave such rows out, {upload_with('suspect_rows', 'skip')}."


def to_item(place: int, record: Any, dataset: Dataset, is_table: bool) -> dict[str, Any] | None:
    """Return a record as an item with `messages`, or None if it is to be skipped. Raise with all of its problems."""
    record = unwrapped(record)
    if not isinstance(record, dict):
        raise RecordError(place, f"not a JSON object, such as {EXAMPLE}")
    is_usual = not dataset.columns and not dataset.supervised
    if is_usual and not totals_label(record, is_table) and (item := plain_item(record)):
        return item
    return _general_item(place, record, dataset, is_table)


def _general_item(place: int, record: dict[str, Any], dataset: Dataset, is_table: bool) -> dict[str, Any] | None:
    columns = dataset.columns or _NO_COLUMNS
    as_version_1 = dataset.reader_version == 1 and bool(columns.user or record.get("messages") or _has_prompt(record))
    if as_version_1 and columns.assistant and not dataset.supervised:
        columns = columns.model_copy(update={"assistant": None})
    if not as_version_1:
        _clear_nans(record)
    fields = Fields(record, columns, _unread_by_version_1(record) if as_version_1 else columns.ignored, is_table)
    if not as_version_1 and (label := totals_label(record, is_table)):
        fields.suspicions.append(f"{label!r} looks like a row of totals")
    if opening := find_opening(fields):
        check_left_out(fields, opening, dataset.supervised)
    else:  # the row is refused, and the rest of it is still checked
        opening = Opening("", [STAND_IN_QUESTION])
    if not as_version_1:
        _unpad(fields, opening, dataset.supervised)
        _rename_thinking(opening)
    item = _item(fields, opening, dataset.supervised)
    fields.problems += [_renumbered(each, opening) for each in conversation_problems(item, dataset.supervised)]
    if (fields.suspicions or fields.is_incomplete) and columns.suspect_rows == "skip":
        return None
    if fields.suspicions and not columns.suspect_rows:
        fields.problems.insert(0, _suspicion(fields))
    elif fields.is_incomplete:
        raise RecordError(place, f"{_joined(fields.problems).removesuffix('.')}. {_TO_SKIP}")
    if fields.problems:
        raise RecordError(place, _joined(fields.problems))
    return item


def unwrapped(record: Any) -> Any:
    """Return a record as an object with the row's fields, if its file holds it in another way."""
    match record:
        case [first, *_] if is_turn(first):
            return {"messages": record}
        case [dict(request), response, *_]:  # as OpenAI's script for parallel requests logs them
            return {"request": request, "response": response if isinstance(response, dict) else {"error": "failed"}}
        case {"item": dict(item)} if record.keys() <= {"item", "sample"}:  # as OpenAI's evaluations take them
            return item
    return record


def _clear_nans(record: dict[str, Any]) -> None:
    """Replace NaN with null. It is what `json.dumps` writes for an empty cell of a pandas frame."""
    for key, value in record.items():
        if isinstance(value, float) and math.isnan(value):
            record[key] = None


def _rename_thinking(opening: Opening) -> None:
    """Give a turn's reasoning its usual name, if it has the one that gpt-oss's chat template reads."""
    for index, turn in enumerate(opening.messages):
        match turn:
            case {"thinking": str(text)} if not turn.get("reasoning") and not turn.get("reasoning_content"):
                opening.messages[index] = turn | {"reasoning": text}


def _renumbered(problem: str, opening: Opening) -> str:
    """Return a problem with its message numbered as in the file, which lacks a system prompt from another column."""
    if not opening.added_system:
        return problem
    return re.sub(r"^messages\[(\d+)", lambda found: f"messages[{int(found[1]) - 1}", problem)


def _has_prompt(record: dict[str, Any]) -> bool:
    return any(key.casefold() == "prompt" for key in record)


def _unread_by_version_1(record: dict[str, Any]) -> set[str]:
    """Return the fields that played no part in a row's messages under version 1 of the rules."""
    read = {"completion", "tools", "prompt" if record.get("messages") is None else "messages"}
    return {key.strip().casefold() for key in record} - read


def _unpad(fields: Fields, opening: Opening, supervised: bool) -> None:
    """Remove null padding from the messages, the tools and any calls. Other fields keep their nulls, as in TRL."""
    record = fields.record
    tool_keys = [key for key in _TOOL_KEYS if record.get(key)]
    record |= {key: transposed(record[key]) for key in tool_keys}
    if not padding.has_nulls([record, opening.messages]):
        return
    schemas = padding.argument_schemas(record)
    padded = padding.is_padded(opening.messages)
    opening.messages = padding.unpad_messages(opening.messages, schemas)
    for key, value in record.items():
        if key in tool_keys:
            record[key] = padding.unpad_tools(value, padded)
        elif key == opening.key and isinstance(value, list):
            record[key] = padding.unpad_messages(value, schemas)
        elif tool_keys or supervised:
            record[key] = padding.unpad_calls(value, schemas)


def _item(fields: Fields, opening: Opening, supervised: bool) -> dict[str, Any]:
    """Return the row for its kind of job. A supervised job has no grader, and so no use for the other fields."""
    record = fields.record
    if opening.key not in ("messages", "prompt") and record.get("tools"):
        record["tools"] = offered_tools(record)
    if supervised:
        tool_fields = {name: record[name] for name in fields.present(*TOOL_FIELDS) if name in record}
        return {"messages": answers.with_answer(fields, opening), "tools": None, "functions": None, **tool_fields}
    if not fields.filled(*_TOOL_KEYS) and offered_tools(record):  # they are ignored, and so for the grader alone
        record["tool_choice"] = "none"
    messages = answers.without_answer(fields, opening)
    return record | {"messages": messages}


def _suspicion(fields: Fields) -> str:
    """Return the problem of a suspect row. Keeping it is a choice only if nothing else is wrong with it."""
    problem = f"{', and '.join(fields.suspicions)}. {_TO_SKIP}"
    return problem if fields.problems else f"{problem} To keep them, {upload_with('suspect_rows', 'keep')}."


def _joined(problems: list[str]) -> str:
    """Return the problems as one message, without repeats."""
    *earlier, last = list(dict.fromkeys(problems))[:MAX_PROBLEMS]
    return "; ".join([*(problem.removesuffix(".") for problem in earlier), last])
