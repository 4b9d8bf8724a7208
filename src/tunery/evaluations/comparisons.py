"""From an evaluation's scores to intervals, and from those to whether a candidate has won."""

from collections.abc import Sequence

import numpy

from tunery.schemas.evaluations import Contestant, Interval, Measure, ModelResult, Outcome

RESAMPLES = 2000
# With fewer, a bootstrap is sure of far too much.
MIN_ROWS = 10
MAX_ERROR_SHARE = 0.05

Scores = Sequence[float | None]


def estimate(scores: Scores) -> Interval:
    values = numpy.array([score for score in scores if score is not None])
    if len(values) < MIN_ROWS:
        return Interval(mean=values.mean() if len(values) else None, low=None, high=None, rows=len(values))
    chance = numpy.random.default_rng(0)
    means = [chance.choice(values, (100, len(values))).mean(axis=1) for _ in range(RESAMPLES // 100)]
    low, high = numpy.quantile(means, [0.025, 0.975])
    return Interval(mean=values.mean(), low=low, high=high, rows=len(values))


def difference(scores: Scores, baseline: Scores) -> Interval:
    """Row by row, so that rows which are hard for both add no noise."""
    return estimate([None if a is None or b is None else a - b for a, b in zip(scores, baseline, strict=True)])


def summarise(
    contestant: Contestant, own: Sequence[Outcome], baseline: Sequence[Outcome], rails: Sequence[str]
) -> ModelResult:
    def measure(rail: str | None) -> Measure:
        scores = _scores(own, rail)
        gap = None if own is baseline else difference(scores, _scores(baseline, rail))
        return Measure(score=estimate(scores), difference=gap)

    answered, errors = [each for each in own if each.finish_reason], [each.error for each in own if each.error]
    inputs, outputs = sum(each.input_tokens for each in own), sum(each.output_tokens for each in own)
    p50, p95 = numpy.quantile([1000 * each.seconds for each in answered], [0.5, 0.95]) if answered else (None, None)
    cost = None
    if answered and contestant.input_price is not None and contestant.output_price is not None:
        cost = round(1000 * (inputs * contestant.input_price + outputs * contestant.output_price) / len(answered))
    return ModelResult(
        **dict(measure(None)),
        label=contestant.label,
        model=contestant.model,
        guard_rails={rail: measure(rail) for rail in rails},
        errors=len(errors),
        first_error=errors[0] if errors else None,
        truncated=sum(each.finish_reason == "length" for each in own),
        latency_p50=p50,
        latency_p95=p95,
        input_tokens=inputs,
        output_tokens=outputs,
        micros_per_1000_requests=cost,
    )


def verdict(
    candidate: Sequence[Outcome], incumbent: Sequence[Outcome], rails: Sequence[str], tolerance: float
) -> tuple[bool, str]:
    """Whether the candidate should replace the incumbent, and why. What was not measured counts against it."""
    pairs = list(zip(candidate, incumbent, strict=True))
    if (
        unfair := sum(bool(a.error or b.error) or (a.score is None) != (b.score is None) for a, b in pairs)
    ) > MAX_ERROR_SHARE * len(pairs):
        return False, f"A model or a grader failed on {unfair} of {len(pairs)} rows, or scored only one of the two."
    gap = difference(_scores(candidate, None), _scores(incumbent, None))
    if gap.low is None:
        return False, f"Both models have a score on only {gap.rows} row(s), and a comparison needs {MIN_ROWS}."
    figures = f"{gap.mean:+.3g} (95% interval {gap.low:+.3g} to {gap.high:+.3g}, over {gap.rows} rows)"
    if gap.low <= 0:
        return False, f"The candidate is not surely better. Its score differs from the incumbent's by {figures}."
    for rail in rails:
        if (change := difference(_scores(candidate, rail), _scores(incumbent, rail)).mean) is None:
            return False, f"The guard rail {rail} has no row with a score for both models."
        if change < -tolerance - 1e-9:
            return False, f"The guard rail {rail} falls by {-change:.3g}, although the score changes by {figures}."
    return True, f"The candidate beats the incumbent by {figures}{', and no guard rail falls' * bool(rails)}."


def _scores(outcomes: Sequence[Outcome], rail: str | None) -> Scores:
    return [each.score if rail is None else each.guard_rails.get(rail) for each in outcomes]
