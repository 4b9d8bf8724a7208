"""Turns stored completions (an alias's or a model's recorded traffic) into a file for a job or an evaluation."""

import itertools
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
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

READ_BATCH_SIZE = 50
LATEST_FIRST = col(CompletionRow.changed_at).desc()
# These filters split the completions into three sets, in order of preference.
_FEEDBACK_FIRST = [
    TrafficFilter(has_correction=True),
    TrafficFilter(has_correction=False, has_feedback=True),
    TrafficFilter(has_feedback=False),
]
# A function that holds so many bytes of the tenant's storage quota while its context is open, or raises.
# It is passed in because it measures all that a tenant stores, which this package may not import.
RoomFor = Callable[[int], AbstractContextManager[object]]


def create_dataset(
    platform: Platform, tenant_id: str, request: TrafficDatasetRequest, idempotency_key: str | None, room_for: RoomFor
) -> File:
    """Create a file from the latest stored completions that match the request's filter."""
    with platform.db.read() as session:
        ids = traffic.ids(session, traffic.matching(tenant_id, request.filter).order_by(LATEST_FIRST), request.limit)
    supervised = request.method == "supervised"
    file, _ = write_file(
        platform, tenant_id, {"all": ids}, supervised, idempotency_key=idempotency_key, room_for=room_for
    )
    return file


def write_file(
    platform: Platform,
    tenant_id: str,
    ids_by_group: Mapping[str, Sequence[str]],
    supervised: bool,
    usable: Callable[[CompletionRow], bool] = lambda _: True,
    required_variables: Sequence[str] = (),
    expires_after: int | None = None,
    idempotency_key: str | None = None,
    room_for: RoomFor = nullcontext,
) -> tuple[File, Counter[str]]:
    """Write completions to a new file. Return the file, and how many rows came from each named group of ids.

    A completion is skipped if it is not `usable`, if its row lacks one of the `required_variables` (those that a
    grader's templates read), or if the row is too large.

    A reinforcement file has each prompt once. It takes a completion with a correction if there is one, else one with
    feedback, and else the first.
    """
    counts = Counter[str]()
    fingerprints = set[bytes]()
    filters = [TrafficFilter()] if supervised else _FEEDBACK_FIRST
    platform.disk.require_room()
    with tempfile.TemporaryFile(dir=platform.settings.data_dir) as content:
        for traffic_filter, (group, ids) in itertools.product(filters, ids_by_group.items()):
            for stored in filter(usable, _read(platform, tenant_id, ids, traffic_filter)):
                row = _supervised_row(stored) if supervised else _prompt_row(stored)
                if not row or not _has_variables(row, required_variables):
                    continue
                line = to_json(row)
                if len(line) > MAX_ROW_CHARACTERS or content.tell() + len(line) >= MAX_FILE_BYTES:
                    continue
                if not supervised:
                    fingerprint = Row(0, line.decode()).fingerprint
                    if fingerprint in fingerprints:
                        continue
                    fingerprints.add(fingerprint)
                content.write(line + b"\n")
                counts[group] += 1
        if not counts:
            matches = sum(map(len, ids_by_group.values()))
            message = f"{matches:,} stored completion(s) match, and none can be used as a row of a dataset."
            raise ApiError(400, message, "filter", "no_rows")
        upload = Upload(content, "traffic.jsonl", "fine-tune", expires_after)
        platform.disk.require_room(stored=content.tell())
        with room_for(content.tell()):
            return create_file(platform, tenant_id, upload, idempotency_key), counts


def _has_variables(row: dict[str, Any], names: Sequence[str]) -> bool:
    try:
        for name in names:
            variables.value(name, {"item": row})
    except variables.VariableError:
        return False
    return True


def _read(
    platform: Platform, tenant_id: str, ids: Sequence[str], traffic_filter: TrafficFilter
) -> Iterator[CompletionRow]:
    """Yield the completions with these ids that match the filter, in the order of `ids`."""
    for start in range(0, len(ids), READ_BATCH_SIZE):
        batch = ids[start : start + READ_BATCH_SIZE]
        with platform.db.read() as session:
            query = traffic.matching(tenant_id, traffic_filter).where(col(CompletionRow.id).in_(batch))
            rows = {row.id: row for row in session.exec(query)}
        yield from (rows[row_id] for row_id in batch if row_id in rows)


def _supervised_row(stored: CompletionRow) -> dict[str, Any] | None:
    """Return the conversation as a supervised example, or None if it does not make a valid one.

    Only the last turn is trained on. That is the correction, or else the model's answer if it was not cut off.
    """
    if not stored.correction and stored.finish_reason == "length":
        return None
    earlier = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in stored.content["messages"]]
    answer = {"role": "assistant", "content": stored.correction} if stored.correction else stored.content["answer"]
    row = {"messages": [*earlier, answer]}
    if tools := stored.content["tools"]:
        row["tools"] = tools
    try:
        Conversation.model_validate(row)
    except ValidationError:
        return None
    return row


def _prompt_row(stored: CompletionRow) -> dict[str, Any] | None:
    """Return a row for reinforcement or an evaluation, or None if the conversation has no message from the user.

    The prompt ends at the user's last message. Tool calls and their results are left out, since the model makes
    them again in the environment.
    """
    turns = [turn for turn in stored.content["messages"] if turn["role"] != "tool" and not turn.get("tool_calls")]
    while turns and turns[-1]["role"] != "user":
        turns.pop()
    if not turns:
        return None
    answer = stored.content["answer"]["content"]
    return {
        "messages": turns,
        "completion": stored.correction or answer,
        "answer": answer,
        "score": stored.score,
        "completion_id": stored.id,
        **(stored.fields or {}),
    }
