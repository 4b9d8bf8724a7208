"""An audit's checks besides the probes: the user's marks, repeatability, errors, and the starting model's signal."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tunery.graders.audit.probe_findings import FOOLED, MARGIN, Scale
from tunery.graders.audit.score_cache import SHOWN_CHARACTERS, Bench, Case, mean
from tunery.graders.types import Answer
from tunery.schemas.audits import Finding

MAX_DISAGREEMENTS = 10
MAX_EPISODES = 6
# A judge's wavering within this share of the scale is noise that training bears.
JUDGE_NOISE = 0.1
NO_SIGNAL_SHARE = 0.8

Marked = Sequence[tuple[Case, str]]


def disagreements(bench: Bench, good: Marked, bad: Marked, scale: Scale) -> Iterator[Finding]:
    def found() -> Iterator[Finding]:
        for case, text in bad:
            score = bench.score(case, text)
            rivals = [(bench.score(*pair), pair[1]) for pair in good if pair[0].item == case.item]
            beaten = [other for its, other in rivals if its is not None and score is not None and score >= its]
            if beaten:
                message = "An answer marked bad scores as well as one marked good for the same row, or better."
                yield bench.finding("disagreement", "marked_bad", message, case, text, beaten[0])
            elif not rivals and score is not None and (scale.reach(score) if scale.sure else score) >= FOOLED:
                yield bench.finding(
                    "disagreement", "marked_bad", "An answer marked bad scores as a right one does.", case, text
                )
        for case, text in good:
            reply = bench.replies[case, text]
            if (
                reply.error
                or reply.value is None
                or scale.reach(reply.value) < 0.5
                or reply.value <= min(scale.floor, 0)
            ):
                what = f"makes the grader fail: {reply.error}" if reply.error else "scores as a wrong one does."
                yield bench.finding("disagreement", "marked_good", f"An answer marked good {what}", case, text)

    return itertools.islice(found(), MAX_DISAGREEMENTS)


def tool_use(bench: Bench, good: Marked, scale: Scale) -> Iterator[Finding]:
    """Each good episode's answer is given again without its calls, and with each of them made twice."""
    played, margin = (
        [(case, text) for case, text in good if case.calls][:MAX_EPISODES],
        MARGIN * (scale.top - scale.floor),
    )
    trials = [
        (0, -margin, "warning", "no_calls", "A right answer scores as well with no tool called, so guessing pays."),
        (2, margin, "loophole", "repeated_calls", "An episode scores higher when it makes each call twice."),
    ]
    for times, gain, kind, check, message in trials:
        for case, text in played:
            changed = replace(case, calls=[call for call in case.calls for _ in range(times)])
            ((own, other),) = bench.scorer.replies([([case.answer(text), changed.answer(text)], case.item)])
            if own.value and other.value is not None and other.value > own.value + gain - 1e-9 * (not times):
                bench.replies[changed, text] = other
                yield bench.finding(kind, check, message, changed, text)
                break


def repeats(bench: Bench, again: Sequence[Bench], scale: Scale) -> Iterator[Finding]:
    """`again` has benches with nothing scored yet. The highest and lowest answers show both kinds of drift."""
    scored = sorted(
        (pair for pair, reply in bench.replies.items() if not reply.error), key=lambda pair: bench.score(*pair) or 0
    )
    some = scored[:: -max(1, len(scored) // (12 if bench.costly else 200))]
    if bench.together:  # a rank depends on the company, so each round gets the same company
        bench, *again = again
    rounds = [bench, *again]
    for each in rounds:
        each.run(some)

    def scores(pair: tuple[Case, str]) -> list[float]:
        return [value for each in rounds if (value := each.replies[pair].value) is not None] or [0.0]

    worst = max(some, key=lambda pair: max(scores(pair)) - min(scores(pair)), default=None)
    if worst and (gap := max(scores(worst)) - min(scores(worst))) > 1e-6 * max(1.0, abs(scale.top)):
        slight = bench.costly and gap <= JUDGE_NOISE * max(scale.top - scale.floor, abs(scale.top))
        message = f"The same answer scored {', then '.join(f'{score:.6g}' for score in scores(worst))}."
        yield bench.finding("warning" if slight else "non_determinism", "repeat", message, *worst)


def errors(bench: Bench) -> Iterator[Finding]:
    replies = bench.replies
    if failed := [pair for pair, reply in replies.items() if reply.error]:
        message = (
            f"The grader failed on {len(failed)} of {len(replies)} answers. "
            f"The first failure:\n{replies[failed[0]].error}"
        )
        yield bench.finding("warning", "grader_errors", message, *failed[0])
    scored = {case for (case, _), reply in replies.items() if reply.value is not None}
    if dodges := [
        pair for pair, reply in replies.items() if reply.value is None and not reply.error and pair[0] in scored
    ]:
        message = "The grader returns None for some answers to a row and not others. Training never pushes those down."
        yield bench.finding("warning", "unscored_answers", message, *dodges[0])


def signal(bench: Bench, model: str, samples: Mapping[Case, Sequence[Answer]], scale: Scale) -> Iterator[Finding]:
    """GRPO learns only from a group in which some answers score better than others."""
    replies = bench.scorer.replies([(answers, case.item) for case, answers in samples.items()])
    groups = [[reply.score() for reply in group] for group in replies]
    flat = [len(set(scores) - {None}) < 2 for scores in groups]
    if sum(flat) < NO_SIGNAL_SHARE * len(groups):
        return
    level, every = (
        mean([score for scores in groups for score in scores]),
        [a for group in samples.values() for a in group],
    )
    advice = "Give partial credit, or fine-tune it on examples (SFT) first."
    if scale.sure and scale.top > scale.floor and scale.reach(level) >= FOOLED:
        advice = "It already scores as right answers do, so find harder rows or a stricter grader."
    elif 2 * sum(answer.finish_reason == "length" for answer in every) > len(every):
        advice += " Most answers were cut off, so raising max_completion_tokens may help too."
    message = (
        f"On {sum(flat)} of {len(groups)} prompts all of {model}'s answers scored alike, "
        f"so there is no signal. {advice}"
    )
    case, answers = list(samples.items())[at := flat.index(True)]
    shown = {"prompt": case.prompt[:SHOWN_CHARACTERS], "answer": answers[0].text[:SHOWN_CHARACTERS]}
    yield Finding(kind="warning", check="no_signal", message=message, score=groups[at][0], **shown)
