"""Scores an audit's answers with the grader, once each, and keeps the replies for the checks to read."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from tunery.datasets.tool_definitions import offered_functions
from tunery.graders.tool_calls import untagged
from tunery.graders.types import Answer, Reply, Scorer
from tunery.schemas.audits import Finding
from tunery.schemas.environments import ScriptedCall
from tunery.schemas.marks import Label, MarkReference
from tunery.schemas.tool_calls import ParsedCall, numbered_calls

SHOWN_CHARACTERS = 2000
MAX_TIMEOUTS = 3
_REMOTE_BATCH_SIZE = 16
# Plays an episode in the environment, given a row, the tool calls to make and the final answer.
ScriptRunner = Callable[[dict[str, Any], Sequence[ScriptedCall], Answer], Answer]


@dataclass(frozen=True, eq=False)
class Case:
    """A row that the audit tests the grader on. In an environment, every answer to the row comes after `calls`."""

    item: dict[str, Any]
    prompt: str
    calls: Sequence[ScriptedCall] = ()
    run_script: ScriptRunner | None = None
    marked: dict[str, Answer] = field(default_factory=dict)  # the examples, by text, with all that a grader sees
    marks: dict[tuple[str, Label], MarkReference] = field(default_factory=dict)  # their marks, by text and label

    @cached_property
    def functions(self) -> list[dict[str, Any]]:
        """The functions that an answer to the row may call. An episode's last turn calls none."""
        return [] if self.run_script else offered_functions(self.item)

    def calls_in(self, text: str) -> list[ParsedCall]:
        """Return the calls that an answer's text holds in tags."""
        calls = untagged(text).calls if self.functions else []
        return [ParsedCall(call.name, call.parsed_arguments) for call in calls]

    def answer(self, text: str) -> Answer:
        answer = self.marked.get(text) or Answer(text)
        if text not in self.marked and (calls := self.calls_in(text)):
            answer = Answer(untagged(text).content, tool_calls=numbered_calls(call.function for call in calls))
        return self.run_script(self.item, self.calls, answer) if self.run_script else answer


# A case, and the text of one answer to it.
Pair = tuple[Case, str]


class ScoreCache:
    """Holds the grader's reply to every answer that has been scored so far.

    `ranks` is true for a judge that ranks answers, and so must see a row's answers side by side. `costly` is true for a
    grader that calls a judge or a service, on which the audit tries fewer answers.
    """

    def __init__(self, scorer: Scorer, ranks: bool, costly: bool, on_progress: Callable[[], None]) -> None:
        self.replies: dict[Pair, Reply] = {}
        self.scorer = scorer
        self.ranks = ranks
        self.costly = costly
        self.on_progress = on_progress

    @property
    def succeeded(self) -> list[Pair]:
        """The answers that the grader handled without an error."""
        return [pair for pair, reply in self.replies.items() if not reply.error]

    def fill(self, pairs: Iterable[Pair]) -> None:
        """Score the answers that have no reply yet, or all of them if the grader ranks.

        After `MAX_TIMEOUTS` timeouts, the remaining answers get an error and the grader is not called.
        """
        by_row: dict[object, list[Pair]] = {}
        for case, text in dict.fromkeys(pairs):
            if self.ranks or (case, text) not in self.replies:
                # A row can have several cases, and a judge that ranks must see the answers of them all together.
                by_row.setdefault(to_json(case.item) if self.ranks else case, []).append((case, text))
        # Answers are scored one by one where possible, because TRL's functions fail for a whole group at once.
        size = 64 if self.ranks else 1
        groups = [same_row[at : at + size] for same_row in by_row.values() for at in range(0, len(same_row), size)]
        batch_size = _REMOTE_BATCH_SIZE if self.costly else 1
        timeouts = 0
        for start in range(0, len(groups), batch_size):
            self.on_progress()
            batch = groups[start : start + batch_size]
            answered = [([case.answer(text) for case, text in group], group[0][0].item) for group in batch]
            if timeouts < MAX_TIMEOUTS:
                batch_replies = self.scorer.replies(answered)
            else:
                batch_replies = [[Reply(error="The grader kept running out of time.")] * len(group) for group in batch]
            for group, replies in zip(batch, batch_replies, strict=True):
                self.replies.update(zip(group, replies, strict=True))
                timeouts += any(reply.timed_out for reply in replies)

    def score(self, case: Case, text: str) -> float | None:
        """Return the answer's score as training would count it, which is usually 0 if the grader failed."""
        return self.replies[case, text].score()

    def values(self, pairs: Iterable[Pair]) -> list[float]:
        """Return the numbers that the grader gave these answers, leaving out any answer that got no number."""
        return [value for pair in pairs if (value := self.replies[pair].value) is not None]

    def disagreement(self, label: Label, message: str, case: Case, answer: str) -> Finding:
        """Build the finding that an answer's score contradicts its label."""
        finding = self.finding("disagreement", f"marked_{label}", message, case, answer)
        return finding.model_copy(update={"mark": case.marks.get((answer, label))})

    def finding(
        self, kind: str, check: str, message: str, case: Case, answer: str, right: str | None = None
    ) -> Finding:
        """Build a finding that shows `answer` with its score, and beside it the `right` answer if one is given."""
        return Finding(
            kind=kind,
            check=check,
            message=message,
            prompt=case.prompt[:SHOWN_CHARACTERS],
            answer=answer[:SHOWN_CHARACTERS],
            calls=case.calls,
            score=self.score(case, answer),
            right_answer=None if right is None else right[:SHOWN_CHARACTERS],
            right_score=None if right is None else self.score(case, right),
        )


def mean(scores: Sequence[float]) -> float:
    """Return the mean, or minus infinity if there are no scores."""
    return sum(scores) / len(scores) if scores else float("-inf")
