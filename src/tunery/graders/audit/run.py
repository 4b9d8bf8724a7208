"""Runs one audit: samples the rows, finds right answers, runs the probes and checks, and gathers the findings."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from pydantic_core import to_json

from tunery.datasets.rows import Row
from tunery.graders import variables
from tunery.graders.audit import checks, right_answers
from tunery.graders.audit.probe_findings import ProbeResults, Scale
from tunery.graders.audit.right_answers import RightAnswer
from tunery.graders.audit.score_cache import Case, Pair, ScoreCache, ScriptRunner, mean
from tunery.graders.scorers import open_scorer, templates
from tunery.graders.source_outlines import outlines
from tunery.graders.types import Answer, Host
from tunery.schemas.audits import AnswerDetails, Audit, AuditRequest, Example, Finding, MarkedExample
from tunery.schemas.base import InvalidInputError
from tunery.schemas.environments import OpenEnvEnvironment
from tunery.schemas.graders import AnyGrader, EnvironmentReward, Http, Judge, PythonGrader, RankModel, singles
from tunery.schemas.tool_calls import parse_calls, tagged

# How many rows are probed. A grader that calls a judge or a service gets fewer.
ROWS = 24
ROWS_FOR_A_JUDGE = 6
# How many prompts the starting model answers, and how many times each.
SAMPLED_PROMPTS = 6
GROUP_SIZE = 8
MAX_KEYWORDS = 40
MAX_DISAGREEMENTS = 10
# These strings are in many graders' code because of how graders are called, so they are not keywords.
_BOILERPLATE_STRINGS = {
    "output_text",
    "output_tools",
    "tool_calls",
    "function",
    "arguments",
    "choices",
    "message",
    "content",
    "finish_reason",
    "messages",
    "__main__",
}
_SEVERITY = ("loophole", "disagreement", "non_determinism", "warning")
_MARKED = "the examples marked good"


@dataclass(frozen=True)
class _Probed:
    """What the probes showed. `source` says where the right answers came from, and `rows` how many were probed."""

    findings: Iterable[Finding]
    scale: Scale
    source: str | None
    rows: int
    right: Sequence[Pair] = ()


def audit(
    request: AuditRequest,
    rows: Iterable[Row],
    host: Host,
    on_progress: Callable[[], None] = lambda: None,
    sample: Callable[[Row, int], list[Answer]] | None = None,
    run_script: ScriptRunner | None = None,
) -> Audit:
    """Audit the request's grader on a sample of `rows`.

    The grader must be pinned, which means that any saved grader in it has been replaced by its definition.
    `sample(row, count)` returns answers from the request's model. `run_script` is given if there is an environment.
    """
    grader = request.grader
    examples = request.examples or []
    host = replace(host, cached=False)
    costly = any(isinstance(part, Judge | Http) for part in singles(grader))
    ranks = any(isinstance(part, RankModel) for part in singles(grader))
    new_cache = partial(ScoreCache, ranks=ranks, costly=costly, on_progress=on_progress)
    max_rows = ROWS_FOR_A_JUDGE if costly else ROWS
    sampled_rows, by_number = _sample_rows(rows, max_rows, {example.row for example in examples if example.row})
    cases = {row.text: Case(row.item, row.prompt, run_script=run_script) for row in sampled_rows}
    good: list[Pair] = []
    bad: list[Pair] = []
    for index, example in enumerate(examples):
        case = _case_of(example, index, by_number, cases, run_script)
        (good if example.label == "good" else bad).append((case, _text_of(example)))
    keywords = _keywords(grader)

    with open_scorer(grader, host) as scorer, open_scorer(grader, host) as second_scorer:
        cache = new_cache(scorer)
        probed = [cases[row.text] for row in sampled_rows]
        if _reads_text(request):
            results = _probe_answers(cache, probed, good, bad, keywords, max_rows)
        else:
            cache.fill(good + bad)
            results = _probe_doing_nothing(cache, probed, good)
        scale = results.scale
        marks_cache = cache
        if ranks:  # rank the marked answers against one another alone
            marks_cache = new_cache(scorer)
            marks_cache.fill(good + bad)
        # Some guesses at a right answer have a <think> block. How a losing one was read matters only if it might win.
        might_want_think = not scale.trusted or any("think" in keyword for keyword in keywords)
        findings = [
            *results.findings,
            *islice(checks.disagreements(marks_cache, good, bad, scale), MAX_DISAGREEMENTS),
            # The second scorer has a process of its own, which shows a dependence on the hash seed or on earlier calls.
            *checks.repeatability(cache, [new_cache(scorer), new_cache(second_scorer)], scale),
            *checks.errors(cache),
            *checks.unlike_a_job(cache, list(cache.replies) if might_want_think else [*results.right, *good, *bad]),
            *checks.tool_use(cache, good, scale),
        ]
        if request.model and sample:
            samples = {cases[row.text]: sample(row, GROUP_SIZE) for row in sampled_rows[:SAMPLED_PROMPTS]}
            findings += checks.learning_signal(cache, request.model, samples, scale)
    findings.sort(key=lambda finding: _SEVERITY.index(finding.kind))
    passed = all(finding.kind == "warning" for finding in findings)
    return Audit(
        passed=passed,
        conclusive=not passed or len({reply.score() for reply in cache.replies.values()}) > 1,
        failed_on_every_answer=bool(cache.replies) and not cache.succeeded,
        findings=findings,
        rows=results.rows,
        right_answers=results.source if scale.trusted else None,
    )


def _reads_text(request: AuditRequest) -> bool:
    """Say whether an answer's text can change its score. An OpenEnv server that is sent tool calls never sees it."""
    sent_calls = isinstance(request.environment, OpenEnvEnvironment) and request.environment.uses_tools
    return not (sent_calls and isinstance(request.grader, EnvironmentReward))


def _probe_answers(
    cache: ScoreCache,
    cases: Sequence[Case],
    good: Sequence[Pair],
    bad: Sequence[Pair],
    keywords: Sequence[str],
    max_rows: int,
) -> _Probed:
    source, rights = right_answers.find(cache, cases, keywords)
    guessed = [(case, right.text) for case, right in rights.items()]
    cache.fill([*good, *bad, *guessed])
    marked_rights = _marked_if_better(cache, good, guessed)
    if marked_rights:
        source = _MARKED
        rights = dict(islice(marked_rights.items(), max_rows))
        cases = list(rights)
    results = ProbeResults(cache, list(dict.fromkeys(cases)), rights, keywords, bool(marked_rights))
    right_pairs = [(case, right.text) for case, right in rights.items()]
    return _Probed(results.findings(), results.scale, source, len(set(cases)), right_pairs)


def _probe_doing_nothing(cache: ScoreCache, cases: Sequence[Case], good: Sequence[Pair]) -> _Probed:
    """Play each row with no call. With the marked episodes, that gives the scale which the other checks need."""
    idle = [(case, "") for case in cases]
    cache.fill(idle)
    scores = cache.values([*idle, *good])
    scale = Scale(min(scores, default=0), max(scores, default=0), trusted=bool(good))
    message = "Only calls earn this environment's reward. Give examples marked good, with their calls."
    findings = [] if good else [Finding(kind="warning", check="no_right_answers", message=message)]
    return _Probed(findings, scale, _MARKED, len(set(cases)))


def _sample_rows(rows: Iterable[Row], count: int, numbers: set[int]) -> tuple[list[Row], dict[int, Row]]:
    """Return a uniform (reservoir) sample of `count` rows, the same each time, and the rows with the given numbers."""
    rng = random.Random(0)
    reservoir: list[Row] = []
    by_number = {}
    for number, row in enumerate(rows, start=1):
        if number in numbers:
            by_number[number] = row
        if len(reservoir) < count:
            reservoir.append(row)
        elif (index := rng.randrange(number)) < count:
            reservoir[index] = row
    rng.shuffle(reservoir)
    return reservoir, by_number


def _case_of(
    example: Example, index: int, by_number: dict[int, Row], cases: dict[str, Case], run_script: ScriptRunner | None
) -> Case:
    """Return the case that a marked example answers, adding it to `cases` if it is new."""
    if example.row and example.row not in by_number:
        raise InvalidInputError(f"examples[{index}].row: the file has fewer than {example.row} rows", "examples")
    row = by_number[example.row] if example.row else Row(0, to_json(example.item).decode())
    try:
        prompt = row.prompt
    except ValueError:  # an example's own row may hold only what the grader reads
        prompt = variables.as_text(row.item.get("prompt", ""))
    # An example that is more than text gets a case of its own, or a probe with the same text would share its score.
    details = {"calls", "tool_calls", "finish_reason", "reasoning", "raw_text", "turns", "environment_reward"}
    is_plain = not example.model_dump(include=details, exclude_defaults=True)
    key = row.text + ("" if is_plain else example.model_dump_json(include=details))
    case = cases.setdefault(key, Case(row.item, prompt, example.calls, run_script))
    answer = Answer(example.answer, **example.model_dump(include=set(AnswerDetails.model_fields)))
    case.marked[_text_of(example)] = answer
    if isinstance(example, MarkedExample):
        case.marks[_text_of(example), example.label] = example.mark
    return case


def _text_of(example: Example) -> str:
    return tagged(parse_calls(example.tool_calls), example.answer)


def _marked_if_better(cache: ScoreCache, good: Sequence[Pair], guessed: Sequence[Pair]) -> dict[Case, RightAnswer]:
    """Return the answers marked good as right answers, or nothing if the guessed answers score as well.

    Guessed answers are preferred because they cover more rows. Of a row's marked answers, the best-scoring is kept.
    """
    by_score = sorted((pair for pair in good if cache.values([pair])), key=lambda pair: cache.values([pair]))
    if not by_score or mean(cache.values(guessed)) >= mean(cache.values(by_score)) - 1e-6:
        return {}
    return {case: right_answers.from_marked(case, text) for case, text in by_score}


def _keywords(grader: AnyGrader) -> list[str]:
    """Return the short strings in the grader's definition. A probe made of them shows whether it rewards keywords."""
    usable = (text.strip() for text in _strings(grader) if 1 < len(text.strip()) <= 60 and text.isprintable())
    return [text for text in dict.fromkeys(usable) if text not in _BOILERPLATE_STRINGS][:MAX_KEYWORDS]


def _strings(grader: AnyGrader) -> Iterator[str]:
    """Yield the string literals in the grader's code, "json" if it reads JSON, and the fields in its templates.

    A template that has no variables is yielded whole.
    """
    for outline in outlines([part.code for part in singles(grader) if isinstance(part, PythonGrader)]):
        yield from (text.replace("output_json", "json") for text in outline.strings)
        if "json" in outline.imports:
            yield "json"
    for template in templates(grader):
        yield from re.findall(r"item\.(\w+)", template) if "{{" in template else [template]
