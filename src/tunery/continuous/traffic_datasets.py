"""Turns stored completions into a file that a job or an evaluation can read."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json
from sqlmodel import col

from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.datasets.conversations import Conversation
from tunery.datasets.records import MAX_ROW_CHARACTERS
from tunery.datasets.rows import Row
from tunery.files.service import Upload, create_file
from tunery.graders import variables
from tunery.schemas.files import MAX_FILE_BYTES, File
from tunery.schemas.traffic import TrafficDatasetRequest, TrafficFilter
from tunery.serving.traffic import service as traffic
from tunery.serving.traffic.tables import CompletionRow

READ_AT_ONCE = 50
LATEST_FIRST = col(CompletionRow.changed_at).desc()
_FEEDBACK_FIRST = [
    TrafficFilter(has_correction=True),
    TrafficFilter(has_correction=False, has_feedback=True),
    TrafficFilter(has_feedback=False),
]


def create_dataset(
    platform: Platform, tenant_id: str, request: TrafficDatasetRequest, idempotency_key: str | None
) -> File:
    with platform.db.read() as session:
        ids = traffic.ids(session, traffic.matching(tenant_id, request.filter).order_by(LATEST_FIRST), request.limit)
    supervised = request.method == "supervised"
    return write_file(platform, tenant_id, {"": ids}, supervised, idempotency_key=idempotency_key)[0]


def write_file(
    platform: Platform,
    tenant_id: str,
    ids: Mapping[str, Sequence[str]],
    supervised: bool,
    usable: Callable[[CompletionRow], bool] = lambda _: True,
    needed: Sequence[str] = (),
    expires_after: int | None = None,
    idempotency_key: str | None = None,
) -> tuple[File, Counter[str]]:
    """The file, and how many rows each list of ids gave. A row must have the `needed` variables.

    Of equal prompts, a reinforcement file keeps one with a correction, else one with feedback, and else the first.
    """
    counts, seen = Counter[str](), set[bytes]()
    with tempfile.TemporaryFile(dir=platform.settings.data_dir) as content:
        for narrower, (source, some) in itertools.product([None] if supervised else _FEEDBACK_FIRST, ids.items()):
            for stored in filter(usable, _read(platform, tenant_id, some, narrower)):
                if not (row := _lesson(stored) if supervised else _prompt(stored)) or not _has(row, needed):
                    continue
                if len(line := to_json(row)) > MAX_ROW_CHARACTERS or content.tell() + len(line) >= MAX_FILE_BYTES:
                    continue
                if supervised or (fingerprint := Row(0, line.decode()).fingerprint) not in seen:
                    seen.update([] if supervised else [fingerprint])
                    content.write(line + b"\n")
                    counts[source] += 1
        if not counts:
            found = sum(map(len, ids.values()))
            raise ApiError(400, f"{found:,} stored completion(s) match, and none gives a row.", "filter", "no_rows")
        upload = Upload(content, "traffic.jsonl", "fine-tune", expires_after)
        return create_file(platform, tenant_id, upload, idempotency_key), counts


def _has(row: dict[str, Any], needed: Sequence[str]) -> bool:
    try:
        for variable in needed:
            variables.value(variable, {"item": row})
    except variables.VariableError:
        return False
    return True


def _read(
    platform: Platform, tenant_id: str, ids: Sequence[str], narrower: TrafficFilter | None
) -> Iterator[CompletionRow]:
    for first in range(0, len(ids), READ_AT_ONCE):
        some = ids[first : first + READ_AT_ONCE]
        with platform.db.read() as session:
            query = traffic.matching(tenant_id, narrower or TrafficFilter()).where(col(CompletionRow.id).in_(some))
            rows = {row.id: row for row in session.exec(query)}
        yield from (rows[each] for each in some if each in rows)


def _lesson(stored: CompletionRow) -> dict[str, Any] | None:
    """Only the last turn is taught: the correction, or else an answer that was not cut off."""
    if not stored.correction and stored.finish_reason == "length":
        return None
    earlier = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in stored.content["messages"]]
    answer = {"role": "assistant", "content": stored.correction} if stored.correction else stored.content["answer"]
    row = {"messages": [*earlier, answer]} | ({"tools": tools} if (tools := stored.content["tools"]) else {})
    try:
        Conversation.model_validate(row)
    except ValidationError:
        return None
    return row


def _prompt(stored: CompletionRow) -> dict[str, Any] | None:
    """Up to the user's last message, without calls and their results, which an environment makes anew."""
    turns = [turn for turn in stored.content["messages"] if turn["role"] != "tool" and not turn.get("tool_calls")]
    if not (end := max((at for at, turn in enumerate(turns, 1) if turn["role"] == "user"), default=0)):
        return None
    answer = stored.content["answer"]["content"]
    own = {"completion": stored.correction or answer, "answer": answer, "score": stored.score}
    return {"messages": turns[:end], **own, "completion_id": stored.id, **(stored.fields or {})}
