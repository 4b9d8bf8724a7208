"""From a grader's definition to something that scores."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from tunery.datasets.rows import Row
from tunery.graders import formula, variables
from tunery.graders.builtin import ConfinedScorer, EnvironmentScorer, TextScorer
from tunery.graders.multi import MultiScorer
from tunery.graders.python import Grader, check_syntax
from tunery.graders.remote import GroupScorer, SampleScorer
from tunery.graders.types import Host, Scorer
from tunery.schemas.environments import AnyEnvironment
from tunery.schemas.graders import (
    AnyGrader,
    EnvironmentReward,
    Http,
    LabelModel,
    Multi,
    PythonGrader,
    RankModel,
    Saved,
    ScoreModel,
    Single,
    Source,
    Sql,
    TextSimilarity,
    singles,
)


def check_definition(grader: AnyGrader) -> None:
    """Refuse what can be refused without running anything."""
    if isinstance(grader, Multi) and grader.calculate_output is not None:
        formula.parse(grader.calculate_output, grader.graders)
    for part in singles(grader):
        if isinstance(part, PythonGrader):
            check_syntax(part)
    for template in templates(grader):
        variables.check(template)


def templates(*graders: AnyGrader | None) -> Iterator[str]:
    for part in singles(*graders):
        for field in ("input", "reference", "currency", "setup", "rubric"):
            given = getattr(part, field, None) or []
            yield from [given] if isinstance(given, str) else [message.content for message in given]


def needs_sandbox(*graders: AnyGrader | None, environments: Iterable[AnyEnvironment | None] = ()) -> bool:
    return any(isinstance(part, Source | Sql | TextSimilarity) for part in [*singles(*graders), *environments])


@contextmanager
def open_scorer(grader: AnyGrader, host: Host) -> Iterator[Scorer]:
    """It raises InvalidInputError if the grader cannot load. Use it on this thread, which its sandboxes die with."""
    with ExitStack() as stack:
        if isinstance(grader, Multi):
            parts = {key: stack.enter_context(closing(_single(part, host))) for key, part in grader.graders.items()}
            scorer: Scorer = MultiScorer(grader, parts)
        else:
            scorer = stack.enter_context(closing(_single(grader, host)))
        scorer.check()
        yield scorer


def _single(grader: Single | Saved, host: Host) -> Scorer:
    match grader:
        case PythonGrader():
            bundle = host.bundle(grader.bundle) if grader.bundle else None
            return Grader(grader, host.timeout, host.folder, host.confined, bundle, host.progress)
        case Sql() | TextSimilarity():
            return ConfinedScorer(grader, host)
        case ScoreModel() | LabelModel() | Http():
            return SampleScorer(grader, host)
        case RankModel():
            return GroupScorer(grader, host)
        case EnvironmentReward():
            return EnvironmentScorer()
        case Saved():
            raise TypeError("a saved grader is looked up before it is run")
    return TextScorer(grader)


def with_fields(rows: Iterable[Row], param: str, *graders: AnyGrader | None) -> Iterator[Row]:
    """The rows, each found to have the fields that the graders' templates name."""
    needed = variables.row_variables(templates(*graders))
    for row in rows:
        names = {"item": row.item} if needed else {}
        try:
            for variable in needed:
                variables.value(variable, names)
        except variables.VariableError as error:
            raise row.error(param, f"the grader's {error}") from None
        yield row
