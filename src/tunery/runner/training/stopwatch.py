"""Times the phases of training. From these times the control plane estimates this job's cost, and later jobs'."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tunery.runner.pool_client import PoolClient
from tunery.runner.rollouts.sampler import Sample
from tunery.schemas.estimates import Round, Work, shared_length


class Stopwatch:
    """Adds up the seconds of each phase, such as "sampling", and reports them by round.

    A round is one training step or one validation. Time that is in no phase is reported as `other_seconds`.
    """

    def __init__(self, started: float) -> None:
        self.pool: PoolClient | None = None  # once this is set, each round also has its share of the pool's time
        self._other_since = started  # moved forward by the seconds of each phase, so that only other time is left
        self._first_report = True
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._rounds: dict[str, Round] = {}

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.add(phase, time.monotonic() - began)

    def add(self, phase: str, seconds: float) -> None:
        self._seconds[phase] += seconds

    def pop_seconds(self, phase: str) -> float:
        """Return a phase's seconds and reset them. They will not count in the next report's `other_seconds`."""
        seconds = self._seconds.pop(phase, 0.0)
        self._other_since += seconds
        return seconds

    def end_round(
        self, step: int, split: str, groups: Sequence[Sequence[Sample]], learned: Sequence[Sequence[Sample]] = ()
    ) -> Round:
        """Record a reinforcement job's round: the groups that were sampled, and those that were learned from."""
        tokens = sum(len(sample.tokens) for group in learned for sample in group)
        self._rounds[split] = Round(
            prompts=[len(group[0].prompt_ids) for group in groups],
            # `Round` marks a truncated answer by a negative length.
            answers=[len(sample.tokens) * (-1 if sample.truncated else 1) for group in groups for sample in group],
            learned_groups=len(learned),
            distinct_share=sum(map(_distinct_tokens, learned)) / tokens if tokens else 1,
            **self._pop_round_seconds(step),
        )
        return self._rounds[split]

    def end_supervised_round(self, split: str, rows: Sequence[tuple[int, int]]) -> None:
        """Record a supervised job's round. Each row is its number of tokens, and how many of them are trained on."""
        self._rounds[split] = Round(
            prompts=[tokens for tokens, _ in rows],
            answers=[trained for _, trained in rows],
            **self._pop_round_seconds(),
        )

    def report(self) -> Work:
        """Return the rounds and the other time since the last report, and start afresh."""
        now = time.monotonic()
        work = Work(**self._rounds, other_seconds=max(0, now - self._other_since), first=self._first_report)
        self._other_since = now
        self._first_report = False
        self._rounds = {}
        return work

    def _pop_round_seconds(self, sampled_step: int | None = None) -> dict[str, float]:
        seconds = {f"{phase}_seconds": self.pop_seconds(phase) for phase in ("sampling", "grading", "learning")}
        if self.pool:
            seconds["pool_sampling_seconds"] = (
                0 if sampled_step is None else self.pool.pop_sampling_seconds(sampled_step)
            )
            seconds["pool_learning_seconds"] = self.pool.pop_seconds("forward", "forward_backward", "optim_step")
        return seconds


def _distinct_tokens(group: Sequence[Sample]) -> int:
    """Count the tokens of a group's answers, taking those with which several answers begin only once."""
    answers = sorted([token.id for token in sample.tokens] for sample in group)
    return sum(len(pair[1]) - shared_length(pair) for pair in itertools.pairwise([[], *answers]))
