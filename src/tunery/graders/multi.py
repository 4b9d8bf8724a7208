"""The `multi` grader, which combines the scores of other graders (its parts) by a formula, by weights or as a mean.

A part can be a gate: an answer that does not pass it scores 0, whatever the other parts give.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tunery.graders import formula
from tunery.graders.types import Answer, Answered, Reply, Scorer
from tunery.schemas.base import InvalidInputError
from tunery.schemas.graders import Grader, Multi
from tunery.schemas.hyperparameters import MAX_SCORE


class MultiScorer(Scorer):
    def __init__(self, grader: Multi, parts: Mapping[str, Scorer]) -> None:
        self._grader = grader
        self._parts = parts
        text = grader.calculate_output
        self._formula = None if text is None else formula.parse(text, grader.graders)

    def check(self) -> None:
        for key, part in self._parts.items():
            try:
                part.check()
            except InvalidInputError as error:
                raise InvalidInputError(f"{key}: {error.message}", error.param) from None

    def pop_load_output(self) -> str:
        return "".join(part.pop_load_output() for part in self._parts.values())

    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        return self.score_many([(answers, item)])[0]

    def score_many(self, answered: Sequence[Answered]) -> list[list[Reply]]:
        # The replies are grouped by part, then prompt, then answer. The two zips regroup them by prompt and answer.
        by_part = [part.score_many(answered) for part in self._parts.values()]
        return [
            [self._combine(dict(zip(self._parts, replies, strict=True))) for replies in zip(*for_prompt, strict=True)]
            for for_prompt in zip(*by_part, strict=True)
        ]

    def _combine(self, replies: Mapping[str, Reply]) -> Reply:
        """Combine the parts' replies to one answer. A failed gate takes precedence over another part's error."""
        values = {key: reply.value for key, reply in replies.items()}
        nested = {f"{key}.{name}": value for key, reply in replies.items() for name, value in reply.parts.items()}
        combined = Reply(
            output="".join(reply.output for reply in replies.values()),
            parts=values | nested,
            warnings=tuple(dict.fromkeys(warning for reply in replies.values() for warning in reply.warnings)),
            reasoning="\n".join(f"{key}: {reply.reasoning}" for key, reply in replies.items() if reply.reasoning),
            judge_tokens=dict(sum((Counter(reply.judge_tokens) for reply in replies.values()), Counter())),
        )
        if any(self._fails_gate(key, values[key]) for key in self._grader.gates):
            return replace(combined, value=0.0)
        for key, reply in replies.items():
            if reply.error:
                return replace(
                    combined, error=f"{key}: {reply.error}", error_kind=reply.error_kind, timed_out=reply.timed_out
                )
        try:
            value = self._combined_value({key: value for key, value in values.items() if value is not None})
            if value is not None and not abs(value) <= MAX_SCORE:
                raise OverflowError(f"{value} is not within ±{MAX_SCORE:g}")
        except (ArithmeticError, ValueError) as error:
            return replace(
                combined, error=f"The parts {values} cannot be combined: {error}", error_kind="formula_parse_error"
            )
        return replace(combined, value=value)

    def _fails_gate(self, key: str, value: float | None) -> bool:
        """Say whether a part scored below its `pass_threshold`, which by default is 1, allowing for rounding."""
        part = self._grader.graders[key]
        threshold = part.pass_threshold if isinstance(part, Grader) else None
        return value is not None and value < (1 - 1e-9 if threshold is None else threshold)

    def _combined_value(self, values: Mapping[str, float]) -> float | None:
        """Combine the scores of the parts that apply to the answer.

        A part that does not apply adds nothing to a sum or a mean, and leaves a formula that uses it with no value.
        """
        if self._formula:
            calculate, used = self._formula
            return calculate(values) if used <= values.keys() else None
        if self._grader.weights is not None:
            terms = [weight * values[key] for key, weight in self._grader.weights.items() if key in values]
            return math.fsum(terms) if terms else None
        # Gates are left out of the mean, unless every part is a gate.
        keys = self._grader.graders.keys() - set(self._grader.gates) or self._grader.graders.keys()
        terms = [value for key, value in values.items() if key in keys]
        return math.fsum(terms) / len(terms) if terms else None
