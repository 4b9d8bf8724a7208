"""Scores an audit's answers, each once, and remembers how the grader took them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tunery.graders.types import Answer, Answered, Reply, Scorer
from tunery.schemas.audits import Finding
from tunery.schemas.environments import ScriptedCall

SHOWN_CHARACTERS = 2000
MAX_TIMEOUTS = 3
_AT_ONCE = 16
# Plays an episode from a row, with these calls and this last turn.
Player = Callable[[dict[str, Any], Sequence[ScriptedCall], str], Answer]


@dataclass(frozen=True, eq=False)
class Case:
    """A row that is being probed. In an environment, each answer to it comes after `calls`."""

    item: dict[str, Any]
    prompt: str
    calls: Sequence[ScriptedCall] = ()
    player: Player | None = None

    def answer(self, text: str) -> Answer:
        return self.player(self.item, self.calls, text) if self.player else Answer(text)


class Bench:
    def __init__(self, scorer: Scorer, together: bool, costly: bool, on_progress: Callable[[], None]) -> None:
        """`together` is for a judge that ranks, and so must see a row's answers side by side."""
        self.replies: dict[tuple[Case, str], Reply] = {}
        self.scorer = scorer
        self.together = together
        self.costly = costly
        self.on_progress = on_progress

    def run(self, wanted: Iterable[tuple[Case, str]]) -> None:
        """Score those that have no score yet. A grader that keeps timing out is spared the rest."""
        by_case: dict[Case, list[str]] = {}
        for case, text in dict.fromkeys(wanted):
            if self.together or (case, text) not in self.replies:
                by_case.setdefault(case, []).append(text)
        # Alone where that is possible, because TRL's functions fail for a whole group at once.
        size = 64 if self.together else 1
        groups = [(case, texts[at : at + size]) for case, texts in by_case.items() for at in range(0, len(texts), size)]
        step, timeouts = _AT_ONCE if self.costly else 1, 0
        for first in range(0, len(groups), step):
            self.on_progress()
            some = groups[first : first + step]
            answered: list[Answered] = [(list(map(case.answer, texts)), case.item) for case, texts in some]
            skipped = [[Reply(error="The grader kept running out of time.")] * len(texts) for _, texts in some]
            for (case, texts), replies in zip(
                some, skipped if timeouts >= MAX_TIMEOUTS else self.scorer.replies(answered), strict=True
            ):
                self.replies.update({(case, text): reply for text, reply in zip(texts, replies, strict=True)})
                timeouts += any(reply.timed_out for reply in replies)

    def score(self, case: Case, text: str) -> float | None:
        """As training would count it."""
        return self.replies[case, text].score()

    def finding(
        self, kind: str, check: str, message: str, case: Case, answer: str, right: str | None = None
    ) -> Finding:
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


def mean(scores: Sequence[float | None]) -> float:
    values = [score for score in scores if score is not None]
    return sum(values) / len(values) if values else float("-inf")
