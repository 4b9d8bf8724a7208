"""Times the parts of training, from which the control plane estimates this job and later ones."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tunery.runner.rollouts.sampler import Sample
from tunery.schemas.estimates import Round, Work, shared_length


class Stopwatch:
    def __init__(self, started: float) -> None:
        self._since, self._first = started, True
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._rounds: dict[str, Round] = {}

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._seconds[part] += time.monotonic() - began

    def take(self, part: str) -> float:
        """They are left out of the next report."""
        self._since += (seconds := self._seconds.pop(part, 0.0))
        return seconds

    def end_round(
        self, split: str, groups: Sequence[Sequence[Sample]], learned: Sequence[Sequence[Sample]] = ()
    ) -> None:
        tokens = sum(len(each.tokens) for group in learned for each in group)
        self._rounds[split] = Round(
            prompts=[len(group[0].prompt_ids) for group in groups],
            answers=[len(each.tokens) * (-1 if each.truncated else 1) for group in groups for each in group],
            learned_groups=len(learned),
            distinct_share=sum(map(_distinct_tokens, learned)) / tokens if tokens else 1,
            **{f"{part}_seconds": self.take(part) for part in ("sampling", "grading", "learning")},
        )

    def end_lessons(self, split: str, rows: Sequence[tuple[int, int]]) -> None:
        """Each row is given by its tokens, and those of them that are taught."""
        self._rounds[split] = Round(
            prompts=[tokens for tokens, _ in rows],
            answers=[taught for _, taught in rows],
            sampling_seconds=0,
            grading_seconds=0,
            learning_seconds=self.take("learning"),
        )

    def report(self) -> Work:
        work = Work(**self._rounds, other_seconds=max(0, time.monotonic() - self._since), first=self._first)
        self._since, self._first, self._rounds = time.monotonic(), False, {}
        return work


def _distinct_tokens(group: Sequence[Sample]) -> int:
    answers = sorted([token.id for token in each.tokens] for each in group)
    return sum(len(pair[1]) - shared_length(pair) for pair in zip([[], *answers], answers, strict=False))
