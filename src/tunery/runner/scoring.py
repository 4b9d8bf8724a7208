"""Turns a grader's replies into scores, and decides when the grader is too broken to go on with."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tunery.graders.sandbox import Reply

FAILING_SHARE = 0.9
# A verdict needs enough prompts that a chance run of rows which break the grader cannot end a job.
WINDOW_PROMPTS = 32
# A grader that has never once worked gets less time.
FIRST_PROMPTS = 4
FIRST_SAMPLES = 32
MAX_OUTPUT_CHARACTERS = 8000


class GraderFailedError(Exception):
    """The grader fails on nearly everything."""


@dataclass
class Tally:
    """What the grader did over one step or one validation."""

    error_score: float | Literal["skip"]
    scores: list[float | None] = field(default_factory=list)
    errors: int = 0
    first_error: str | None = None
    output: str = ""

    def add(self, reply: Reply, where: str) -> float | None:
        """Count a reply and return its score. `where` names the row."""
        score = reply.value
        if reply.error:
            score = None if self.error_score == "skip" else self.error_score
            self.errors += 1
            self.first_error = self.first_error or f"{where}:\n{reply.error}"
        self.output += reply.output[: MAX_OUTPUT_CHARACTERS - len(self.output)]
        self.scores.append(score)
        return score

    @property
    def unscored(self) -> int:
        return self.scores.count(None)

    @property
    def mean(self) -> float | None:
        scored = [score for score in self.scores if score is not None]
        return statistics.fmean(scored) if scored else None


class GraderHealth:
    """The latest prompts' replies."""

    def __init__(self) -> None:
        self._prompts: deque[Sequence[Reply]] = deque(maxlen=WINDOW_PROMPTS)
        self._last_error = ""

    def observe(self, replies: Sequence[Reply], where: str) -> None:
        """Take one prompt's replies, and raise if the grader has been failing for long enough."""
        self._prompts.append(replies)
        if errors := [reply.error for reply in replies if reply.error]:
            self._last_error = f"{where}:\n{errors[-1]}"
        never_worked = all(reply.error for earlier in self._prompts for reply in earlier)
        had_a_chance = len(self._prompts) >= FIRST_PROMPTS and sum(map(len, self._prompts)) >= FIRST_SAMPLES
        if len(self._prompts) == WINDOW_PROMPTS or (never_worked and had_a_chance):
            self.check()

    def check(self) -> None:
        """Raise if nearly all the latest samples failed, however few they are."""
        failed = [bool(reply.error) for replies in self._prompts for reply in replies]
        if failed and sum(failed) >= FAILING_SHARE * len(failed):
            raise GraderFailedError(
                f"The grader failed on {sum(failed)} of the last {len(failed)} samples. Mend it, or have it return "
                f"0 for an answer that it cannot read. The latest failure, on {self._last_error}"
            )
