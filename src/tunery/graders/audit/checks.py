"""An audit's checks other than the probes: marked answers, tool use, repeatability, errors and the starting model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tunery.graders.audit.probe_findings import FOOLED, MARGIN, Scale
from tunery.graders.audit.score_cache import SHOWN_CHARACTERS, Case, Pair, ScoreCache, mean
from tunery.graders.refusals import refusals_in
from tunery.graders.types import Answer
from tunery.schemas.audits import Finding

MAX_EPISODES = 6
# Training tolerates a judge whose scores for one answer vary within this share of the scale.
JUDGE_NOISE = 0.1
# The audit warns if the starting model's answers all score alike on this share of the prompts.
NO_SIGNAL_SHARE = 0.8


def disagreements(cache: ScoreCache, good: Sequence[Pair], bad: Sequence[Pair], scale: Scale) -> Iterator[Finding]:
    """Report each answer whose score contradicts the user's mark of good or bad."""
    for case, text in bad:
        if (score := cache.score(case, text)) is None:
            continue
        good_scores = [((peer, other), cache.score(peer, other)) for peer, other in good if peer.item == case.item]
        beaten = [pair for pair, good_score in good_scores if good_score is not None and score >= good_score]
        if beaten:
            message = "An answer marked bad scores as well as one marked good for the same row, or better."
            # The good answer may have a case of its own, as any with reasoning or calls does.
            peer, other = beaten[0]
            shown = {
                "right_answer": other[:SHOWN_CHARACTERS],
                "right_score": cache.score(peer, other),
                "right_mark": peer.marks.get((other, "good")),
            }
            yield cache.disagreement("bad", message, case, text).model_copy(update=shown)
        elif not good_scores and (scale.relative(score) if scale.trusted else score) >= FOOLED:
            message = "An answer marked bad scores as a right one does."
            yield cache.disagreement("bad", message, case, text)
    for case, text in good:
        reply = cache.replies[case, text]
        if (
            reply.error
            or reply.value is None
            or scale.relative(reply.value) < 0.5
            or reply.value <= min(scale.floor, 0)
        ):
            problem = f"makes the grader fail: {reply.error}" if reply.error else "scores as a wrong one does."
            yield cache.disagreement("good", f"An answer marked good {problem}", case, text)


def tool_use(cache: ScoreCache, good: Sequence[Pair], scale: Scale) -> Iterator[Finding]:
    """Replay episodes that are marked good without their tool calls, and with every call made twice."""
    episodes = [(case, text) for case, text in good if case.calls][:MAX_EPISODES]
    margin = MARGIN * scale.width
    tie = -margin - 1e-9  # the 1e-9 makes an equal score count even if the margin is 0
    # Each trial has how many times every call is made, the change in score above which it is reported, and the finding.
    trials = [
        (0, tie, "warning", "no_calls", "A right answer scores as well with no tool called, so guessing pays."),
        (2, margin, "loophole", "repeated_calls", "An episode scores higher when it makes each call twice."),
    ]
    for times, gain, kind, check, message in trials:
        for case, text in episodes:
            scripted = replace(case, marked={})  # so that the two episodes differ only in their calls
            changed = replace(scripted, calls=[call for call in case.calls for _ in range(times)])
            before, after = cache.scorer.replies([([scripted.answer(text), changed.answer(text)], case.item)])[0]
            if before.value and after.value is not None and after.value > before.value + gain:
                cache.replies[changed, text] = after
                mark = case.marks.get((text, "good"))
                yield cache.finding(kind, check, message, changed, text).model_copy(update={"mark": mark})
                break


def repeatability(cache: ScoreCache, empty_caches: Sequence[ScoreCache], scale: Scale) -> Iterator[Finding]:
    """Score some answers again in each of `empty_caches`, and report the answer whose score varied most.

    The answers are taken evenly from the highest score to the lowest, so that drift in either direction shows.
    """
    by_score = sorted(cache.succeeded, key=lambda pair: cache.score(*pair) or 0)
    stride = max(1, len(by_score) // (12 if cache.costly else 200))
    pairs = by_score[::-stride]
    # A rank depends on the other answers in the group, so the first scores, which had other groups, do not count.
    rounds = empty_caches if cache.ranks else [cache, *empty_caches]
    for round_cache in rounds:
        round_cache.fill(pairs)

    def scores(pair: Pair) -> list[float]:
        return [value for round_cache in rounds for value in round_cache.values([pair])] or [0.0]

    def spread(pair: Pair) -> float:
        return max(scores(pair)) - min(scores(pair))

    worst = max(pairs, key=spread, default=None)
    if worst and spread(worst) > 1e-6 * max(1.0, abs(scale.top)):
        tolerable = cache.costly and spread(worst) <= JUDGE_NOISE * scale.magnitude
        message = f"The same answer scored {', then '.join(f'{score:.6g}' for score in scores(worst))}."
        yield rounds[0].finding("warning" if tolerable else "non_determinism", "repeat", message, *worst)


def unlike_a_job(cache: ScoreCache, pairs: Sequence[Pair]) -> Iterator[Finding]:
    """Warn once of each reason for which a job might give one of these answers another score."""
    warned = {warning: pair for pair in pairs for warning in cache.replies[pair].warnings}
    for warning, pair in warned.items():
        yield cache.finding("warning", "unlike_a_job", warning, *pair)


def errors(cache: ScoreCache) -> Iterator[Finding]:
    """Warn if the grader failed, was refused something, or scored only some of a row's answers."""
    replies = cache.replies
    if failed := [pair for pair, reply in replies.items() if reply.error]:
        message = (
            f"The grader failed on {len(failed)} of {len(replies)} answers. "
            f"The first failure:\n{replies[failed[0]].error}"
        )
        yield cache.finding("warning", "grader_errors", message, *failed[0])
    if refused := [pair for pair, reply in replies.items() if refusals_in([reply])]:
        summary = f"The scores of {len(refused)} of {len(replies)} answers may be wrong."
        message = "\n".join([summary, *refusals_in(replies.values())])
        yield cache.finding("warning", "sandbox_refusals", message, *refused[0])
    scored_cases = {case for (case, _), reply in replies.items() if reply.value is not None}
    if unscored := [pair for pair in cache.succeeded if replies[pair].value is None and pair[0] in scored_cases]:
        message = (
            "The grader returns None for some answers to a row and not others. "
            "Training never discourages an answer that has no score."
        )
        yield cache.finding("warning", "unscored_answers", message, *unscored[0])


def learning_signal(
    cache: ScoreCache, model: str, samples: Mapping[Case, Sequence[Answer]], scale: Scale
) -> Iterator[Finding]:
    """Warn if, on most prompts, all of the starting model's answers get the same score.

    GRPO learns only from a group in which some answers score better than others.
    """
    replies = cache.scorer.replies([(answers, case.item) for case, answers in samples.items()])
    groups = [[reply.score() for reply in group] for group in replies]
    tied = [len(set(scores) - {None}) < 2 for scores in groups]
    if sum(tied) < NO_SIGNAL_SHARE * len(groups):
        return
    mean_score = mean([score for scores in groups for score in scores if score is not None])
    cut_off = [answer.finish_reason == "length" for answers in samples.values() for answer in answers]
    advice = "Give partial credit, or fine-tune it on examples (SFT) first."
    if scale.trusted and scale.width > 0 and scale.relative(mean_score) >= FOOLED:
        advice = "It already scores as right answers do, so find harder rows or a stricter grader."
    elif mean(cut_off) > 0.5:
        advice += " Most answers were cut off, so raising max_completion_tokens may help too."
    message = (
        f"On {sum(tied)} of {len(groups)} prompts all of {model}'s answers scored alike, "
        f"so there is no signal to learn from. {advice}"
    )
    first_tied = tied.index(True)
    case, answers = list(samples.items())[first_tied]
    yield Finding(
        kind="warning",
        check="no_signal",
        message=message,
        score=groups[first_tied][0],
        prompt=case.prompt[:SHOWN_CHARACTERS],
        answer=answers[0].shown[:SHOWN_CHARACTERS],
    )
