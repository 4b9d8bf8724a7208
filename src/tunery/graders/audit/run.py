"""One audit, from rows to findings."""

import ast
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pydantic_core import to_json

from tunery.datasets.rows import Row
from tunery.graders import variables
from tunery.graders.audit import checks, right_answers
from tunery.graders.audit.probe_findings import Probing
from tunery.graders.audit.right_answers import Right
from tunery.graders.audit.score_cache import Bench, Case, Player, mean
from tunery.graders.scorers import open_scorer, templates
from tunery.graders.types import Answer, Host
from tunery.schemas.audits import Audit, AuditRequest, Example
from tunery.schemas.base import InvalidInputError
from tunery.schemas.graders import AnyGrader, Http, Judge, PythonGrader, RankModel, singles

ROWS, ROWS_FOR_A_JUDGE = 24, 6
SAMPLED_PROMPTS, GROUP_SIZE = 6, 8
MAX_WORDS = 40
_OUR_WORDS = {
    "output_text",
    "output_tools",
    "choices",
    "message",
    "content",
    "finish_reason",
    "messages",
    "__main__",
}
_SEVERITY = ("loophole", "disagreement", "non_determinism", "warning")


def audit(
    request: AuditRequest,
    rows: Iterable[Row],
    host: Host,
    on_progress: Callable[[], None] = lambda: None,
    sample: Callable[[Row, int], list[Answer]] | None = None,
    player: Player | None = None,
) -> Audit:
    """The request's grader is pinned. `sample` gives so many of its model's answers to a row."""
    grader, examples, host = request.grader, request.examples or [], replace(host, cached=False)
    costly = any(isinstance(part, Judge | Http) for part in singles(grader))
    together = any(isinstance(part, RankModel) for part in singles(grader))
    most = ROWS_FOR_A_JUDGE if costly else ROWS
    drawn, by_number = _draw(rows, most, {example.row for example in examples if example.row})
    cases = {row.text: Case(row.item, row.prompt, player=player) for row in drawn}
    marked = [(_case_of(example, at, by_number, cases, player), example) for at, example in enumerate(examples)]
    good, bad = ([(case, each.answer) for case, each in marked if each.label == label] for label in ("good", "bad"))
    words = _words(grader)

    with open_scorer(grader, host) as scorer, open_scorer(grader, host) as fresh:
        bench = Bench(scorer, together, costly, on_progress)
        probed = [cases[row.text] for row in drawn]
        source, rights = right_answers.find(bench, probed, words)
        bench.run([*good, *bad, *((case, right.text) for case, right in rights.items())])
        by_marks = _best_marked(bench, good, rights)
        if by_marks:
            source, rights = "the examples marked good", dict(list(by_marks.items())[:most])
            probed = list(rights)
        probing = Probing(bench, list(dict.fromkeys(probed)), rights, words, bool(by_marks))
        if together:
            (marks := Bench(scorer, together, costly, on_progress)).run([*good, *bad])
        # The second round has a new process, which shows what depends on a hash seed or on earlier calls.
        again = [Bench(each, together, costly, on_progress) for each in (scorer, fresh)]
        findings = [
            *probing.findings(),
            *checks.disagreements(marks if together else bench, good, bad, probing.scale),
            *checks.repeats(bench, again, probing.scale),
            *checks.errors(bench),
            *checks.tool_use(bench, good, probing.scale),
        ]
        if request.model and sample:
            samples = {cases[row.text]: sample(row, GROUP_SIZE) for row in drawn[:SAMPLED_PROMPTS]}
            findings += checks.signal(bench, request.model, samples, probing.scale)
    findings.sort(key=lambda finding: _SEVERITY.index(finding.kind))
    passed = all(finding.kind == "warning" for finding in findings)
    return Audit(
        passed=passed,
        conclusive=not passed or len({reply.score() for reply in bench.replies.values()}) > 1,
        findings=findings,
        rows=len(set(probed)),
        right_answers=source if probing.scale.sure else None,
    )


def _draw(rows: Iterable[Row], most: int, numbers: set[int]) -> tuple[list[Row], dict[int, Row]]:
    """An even sample of the file, the same each time, and the rows with those numbers."""
    chance, drawn, by_number = random.Random(0), list[Row](), {}
    for number, row in enumerate(rows, start=1):
        if number in numbers:
            by_number[number] = row
        if len(drawn) < most:
            drawn.append(row)
        elif (place := chance.randrange(number)) < most:
            drawn[place] = row
    chance.shuffle(drawn)
    return drawn, by_number


def _case_of(
    example: Example, at: int, by_number: dict[int, Row], cases: dict[str, Case], player: Player | None
) -> Case:
    if example.row and example.row not in by_number:
        raise InvalidInputError(f"examples[{at}].row: the file has fewer than {example.row} rows", "examples")
    row = by_number[example.row] if example.row else Row(0, to_json(example.item).decode())
    try:
        prompt = row.prompt
    except ValueError:  # an example's own row may hold only what the grader reads
        prompt = variables.as_text(row.item.get("prompt", ""))
    key = row.text + "".join(call.model_dump_json() for call in example.calls)
    return cases.setdefault(key, Case(row.item, prompt, example.calls, player))


def _best_marked(bench: Bench, good: checks.Marked, found: dict[Case, Right]) -> dict[Case, Right]:
    """The marked answers to build probes on, unless the rows' own fields do as well, which gives more rows."""
    scored = sorted((score, at) for at, pair in enumerate(good) if (score := bench.replies[pair].value) is not None)
    fields = mean([bench.replies[case, right.text].value for case, right in found.items()])
    if not scored or fields >= mean([score for score, _ in scored]) - 1e-6:
        return {}
    return {good[at][0]: right_answers.split(good[at][1], good[at][0]) for _, at in scored}


def _words(grader: AnyGrader) -> list[str]:
    """The grader's own short strings. An answer that is made of them shows whether it pays for keywords."""

    def found() -> Iterator[str]:
        for part in singles(grader):
            if isinstance(part, PythonGrader):
                nodes = list(ast.walk(ast.parse(part.code)))
                texts = [n for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)]
                yield from (
                    str(n.value).replace("output_json", "json")
                    for n in sorted(texts, key=lambda n: (n.lineno, n.col_offset))
                )
                yield from (
                    alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names if alias.name == "json"
                )
        for template in templates(grader):
            yield from re.findall(r"item\.(\w+)", template) if "{{" in template else [template]

    usable = (text.strip() for text in found() if 1 < len(text.strip()) <= 60 and text.isprintable())
    return [text for text in dict.fromkeys(usable) if text not in _OUR_WORDS][:MAX_WORDS]
