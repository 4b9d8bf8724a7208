"""The graders that compare an answer with its row, and need neither a tenant's code nor a judge."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunery.graders import strict, variables
from tunery.graders.python import Grader
from tunery.graders.types import Answer, Host, Reply, Scorer
from tunery.graders.variables import VariableError
from tunery.schemas.graders import (
    Amount,
    Citation,
    Forbidden,
    JsonMatch,
    Length,
    PythonGrader,
    Sql,
    StringCheck,
    TextSimilarity,
)

TextCheck = StringCheck | Amount | JsonMatch | Citation | Length | Forbidden


def variable_failure(error: VariableError) -> Reply:
    return Reply(error=str(error), error_kind="invalid_variable_error")


class TextScorer(Scorer):
    def __init__(self, grader: TextCheck) -> None:
        self._grader = grader

    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        replies = []
        for answer in answers:
            try:
                replies.append(Reply(_score(self._grader, answer, {"sample": answer.sample, "item": item})))
            except VariableError as error:
                replies.append(variable_failure(error))
        return replies


def _score(grader: TextCheck, answer: Answer, names: dict[str, Any]) -> float:
    text = variables.render(grader.input, names)
    if isinstance(grader, Amount | Citation | Forbidden) and len(text) > strict.MAX_CHARACTERS:
        return 0.0
    match grader:
        case StringCheck():
            reference = variables.render(grader.reference, names)
            if grader.operation in ("like", "ilike"):
                return float(
                    reference in text if grader.operation == "like" else reference.casefold() in text.casefold()
                )
            return float((text == reference) is (grader.operation == "eq"))
        case Amount():
            currency = variables.render(grader.currency, names) if grader.currency else None
            return strict.amount(text, variables.value(grader.reference, names), currency, grader.tolerance)
        case JsonMatch():
            return strict.json_match(text, variables.value(grader.reference, names))
        case Citation():
            return strict.citation(text, variables.value(grader.reference, names))
        case Length():
            cut_off = answer.finish_reason == "length"
            return 0.0 if cut_off else strict.within_length(text, grader.max_words, grader.max_characters)
        case Forbidden():
            return strict.avoids(text, grader.phrases)


class EnvironmentScorer(Scorer):
    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        outside = Reply(error="This grader needs an episode in an environment.", error_kind="other_error")
        return [Reply(answer.environment_reward) if answer.turns else outside for answer in answers]


class ConfinedScorer(Scorer):
    """Runs one of the files in `confined/`."""

    def __init__(self, grader: Sql | TextSimilarity, host: Host) -> None:
        self._grader = grader
        name, self._warm_up = "sql", {"setup": "", "reference": "SELECT 1"}
        if isinstance(grader, TextSimilarity):
            name, self._warm_up = "similarity", {"reference": "a", "metric": grader.evaluation_metric}
        source = Path(__file__).with_name("confined").joinpath(f"{name}.py").read_text("utf-8")
        # The library's import is part of the loading, and not of the first sample's time.
        source += f"\ngrade('a', {self._warm_up!r})\n"
        self._inner = Grader(PythonGrader(type="python", source=source), host.timeout, host.folder, host.confined)

    def check(self) -> None:
        self._inner.check()

    def close(self) -> None:
        self._inner.close()

    def score(self, answers: Sequence[Answer], item: dict[str, Any]) -> list[Reply]:
        return [self._score({"sample": answer.sample, "item": item}) for answer in answers]

    def _score(self, names: dict[str, Any]) -> Reply:
        grader = self._grader
        try:
            text, fields = (
                variables.render(grader.input, names),
                {"reference": variables.render(grader.reference, names)},
            )
            if isinstance(grader, Sql):
                text, fields["setup"] = strict.unfenced(text), variables.render(grader.setup, names)
        except VariableError as error:
            return variable_failure(error)
        reply = self._inner.call({"sample": text, "item": self._warm_up | fields})
        cause = reply.error and f"The {grader.type} grader failed: {reply.error.splitlines()[-1]}"
        return replace(reply, error=cause, error_kind="other_error", output="")
