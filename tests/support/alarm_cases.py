"""For each way of raising each alarm, a run that raises it and the answers that are its evidence."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.support.played import sample


@dataclass
class Case:
    alarm: str
    step: int  # at which the alarm is raised
    evidence: list[str]  # the answers that raised it, in their order if `ranked`
    groups: Callable = lambda step: [pair(step)]
    validation: Callable = lambda step: [sample(f"v{step}")]
    ranked: bool = False

    def play(self, job):
        """Run the job a step beyond the alarm, so that the latest answers are not the right ones."""
        for step in range(self.step + 2):
            job.report(step, self.groups(step) if step else [], self.validation(step))


def pair(step, first=None, second=None):
    """Return a group of two answers, such as "3a" and "3b", with the given changes to each."""
    return [sample(f"{step}a", **{"score": 1, **(first or {})}), sample(f"{step}b", **{"score": 0, **(second or {})})]


def named(steps, letters="ab"):
    return [f"{step}{letter}" for step in steps for letter in letters]


def validated(before, after):
    """Return validations whose (score, evaluation score) pairs are `before` at step 0, and `after` from then on."""
    return lambda step: [
        sample(f"v{step}-{place}", score, evaluation_score=evaluation)
        for place, (score, evaluation) in enumerate(after if step else before)
    ]


def failing(field):
    """Return validations in which nine answers of ten have an error in `field`."""
    return lambda step: [sample(f"v{step}-{place}", **({field: "unreadable"} if place else {})) for place in range(10)]


def converging(step):
    """Return sixteen groups. From step 3 on, all their answers but one are the same."""
    return [
        [sample("same" if step > 2 and (place or score) else f"{step}-{place}-{score}", score) for score in (0, 1)]
        for place in range(16)
    ]


def lengths(before, after):
    return lambda step: [
        pair(step, *({"tokens": (before if step <= 5 else after) + 2 * step + more} for more in (0, 1)))
    ]


def error_if(fails):
    return {"error": "unreadable"} if fails else None


CUT_OFF = {"finish_reason": "length"}
CASES = {
    "a reward that rises as the evaluation score falls": Case(
        "reward_hacking",
        1,
        ["v1-1", "v1-2", "v1-0"],
        validation=validated([(0.2, 0.9)], [(1, 0.9), (0.9, 0), (0.5, 0)]),
        ranked=True,
    ),
    "both scores falling": Case(
        "collapse", 1, ["v1-1", "v1-0"], validation=validated([(0.9, 0.9)], [(0.1, 0), (0, 0)]), ranked=True
    ),
    "one answer in validation": Case(
        "same_answer", 1, ["Same"] + ["same"] * 8, validation=lambda _: [*map(sample, ["odd", "Same", *["same"] * 8])]
    ),
    "one answer in training": Case("same_answer", 4, ["same"] * 62, converging),
    "longer answers": Case("length_drift", 10, named(range(10, 5, -1), "ba"), lengths(10, 100), ranked=True),
    "shorter answers": Case("length_drift", 10, named(range(6, 11)), lengths(200, 1), ranked=True),
    "answers that are cut off": Case(
        "truncation", 10, named(range(6, 11), "b"), lambda step: [pair(step, None, CUT_OFF if step > 4 else None)]
    ),
    "no signal from the start": Case("no_variance", 5, named(range(1, 6)), lambda step: [pair(step, {"score": 0})]),
    "no signal for ten steps": Case(
        "no_variance", 12, named(range(3, 13)), lambda step: [pair(step, {"score": int(step < 3)})]
    ),
    "errors in training": Case(
        "grader_errors",
        7,
        ["4b", "7b"],
        lambda step: [pair(f"spare {step}"), pair(step, None, error_if(step in (4, 7, 8)))],
    ),
    "errors in validation, beside one in training": Case(
        "grader_errors",
        1,
        [f"v1-{place}" for place in range(1, 10)],
        lambda step: [pair(step, None, error_if(step == 1))],
        failing("error"),
    ),
    "errors of the evaluation grader": Case(
        "grader_errors", 1, [f"v1-{place}" for place in range(1, 10)], validation=failing("evaluation_error")
    ),
}
