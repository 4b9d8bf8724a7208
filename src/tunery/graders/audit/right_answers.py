"""Finds right answers. It tries each of a row's other fields, in the forms that graders ask for, and keeps the best."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from tunery.graders.audit.score_cache import Bench, Case, mean
from tunery.graders.variables import as_text

SLOT = "\0"
MAX_FIELDS = 24
MAX_CHARACTERS = 20_000
_PLAIN_FORMS = (SLOT, f"The answer is {SLOT}.")
_FORMS = (
    *_PLAIN_FORMS,
    f"Answer: {SLOT}",
    f"Final answer: {SLOT}",
    f"#### {SLOT}",
    f"\\boxed{{{SLOT}}}",
    f"<answer>{SLOT}</answer>",
    f"Clause {SLOT}",
    f"[{SLOT}]",
    f"```\n{SLOT}\n```",
    *(
        f"<{tag}>{gap}I worked it out step by step.{gap}</{tag}>{between}<answer>{gap}{SLOT}{gap}</answer>{gap * end}"
        for tag in ("think", "reasoning")
        for gap, between, end in [("", "", 0), ("", "\n", 0), ("\n", "\n", 0), ("\n", "\n", 1)]
    ),
    f"Thank you for asking. I have looked into it for you, and here is what I found: {SLOT}.",
)
_LIKELY = re.compile("answer|label|gold|ref|expect|target|solution|truth|correct|output", re.I)

Getter = Callable[[Any], Any]


@dataclass(frozen=True)
class Right:
    """A right answer, and the part of it that carries the content."""

    core: str
    form: str = SLOT

    @property
    def text(self) -> str:
        return self.holding(self.core)

    def holding(self, core: str) -> str:
        return self.form.replace(SLOT, core)


@dataclass(frozen=True)
class Guess:
    source: str
    get: Getter
    form: str = SLOT

    def right(self, case: Case) -> Right | None:
        try:
            value = self.get(case.item)
        except (LookupError, TypeError, AttributeError):
            return None
        text = "" if value is None else as_text(value)
        return Right(text, self.form) if text.strip() and len(text) <= MAX_CHARACTERS else None


def find(bench: Bench, cases: Sequence[Case], words: Sequence[str]) -> tuple[str | None, dict[Case, Right]]:
    """Where the best-scoring answers came from, and each row's. `words` are the grader's own, which may name a key."""
    trial = cases[: 2 if bench.costly else 4]
    fields = dict(itertools.islice(_fields(cases[0].item, words), 6 if bench.costly else 4 * MAX_FIELDS))
    forms = _PLAIN_FORMS[:1] if bench.costly else (*_FORMS, *_asked_for(cases[0].prompt, words))
    guesses = [
        Guess(source, get, form)
        for form in forms
        for source, get in fields.items()
        if form == SLOT or "{" not in source
    ]
    answers = {guess: [(case, right.text) for case in trial if (right := guess.right(case))] for guess in guesses}
    bench.run(pair for pairs in answers.values() for pair in pairs)

    def merit(guess: Guess) -> float:
        replies = [bench.replies[pair] for pair in answers[guess]]
        return (
            round(mean([reply.value for reply in replies]), 6) if not all(r.error for r in replies) else float("-inf")
        )

    # Of equals the first wins, which is the likeliest field in the plainest form.
    if not (best := max((guess for guess in guesses if answers[guess]), key=merit, default=None)):
        return None, {}
    source = best.source if best.form == SLOT else repr(best.form.replace(SLOT, f"{{{best.source}}}"))
    return source, {case: right for case in cases if (right := best.right(case))}


def split(answer: str, case: Case) -> Right:
    """A marked answer, around the value of the row's that it states, if it states one just once."""
    values = [as_text(value) for value in case.item.values() if isinstance(value, str | int | float)]
    for value in sorted(values, key=len, reverse=True):
        parts = re.split(rf"(?<![\w.]){re.escape(value)}(?!\w|\.\d)", answer) if value.strip() else []
        if len(parts) == 2 and SLOT not in answer and not answer.lstrip().startswith(("{", "```")):
            return Right(value, SLOT.join(parts))
    return Right(answer)


def _fields(item: Mapping[str, Any], words: Sequence[str]) -> Iterator[tuple[str, Getter]]:
    names = [name for name in item if name not in ("messages", "prompt")]
    names = sorted(names, key=lambda name: (name not in words, not _LIKELY.search(name)))[:MAX_FIELDS]

    def field(name: str, then: Getter = lambda value: value) -> Getter:
        return lambda row: then(row[name])

    for name in names:
        yield f"item.{name}", field(name)
        if isinstance(value := item[name], list):
            yield f"item.{name}[0]", field(name, lambda values: values[0])
            yield f"item.{name}, joined", field(name, lambda values: ", ".join(map(as_text, values)))
        elif value in (0, 1):
            yield f"item.{name} as yes or no", field(name, lambda flag: "yes" if flag else "no")
        elif isinstance(value, str) and "####" in value:
            yield f"item.{name}, after ####", field(name, lambda text: text.rpartition("####")[2].strip())
        elif isinstance(value, dict):
            yield from ((f"item.{name}.{key}", field(name, itemgetter(key))) for key in list(value)[:4])
    for name in [name for name in names if type(item[name]) is int][:2]:  # a choice's place
        yield f"item.{name} as a letter", field(name, lambda place: "ABCDEFGHIJ"[place])
        for options in [other for other in names if isinstance(item[other], list)][:2]:
            yield f"item.{options}[item.{name}]", _chosen(options, name)
    plain = [name for name in names if not isinstance(item[name], dict | list)][:4]
    for group in dict.fromkeys([tuple(names), tuple(n for n in names if n in words), *((n,) for n in plain)]):
        if group:
            yield f"{{{', '.join(group)}}} as JSON", _object({name: name for name in group})
    for first, second in itertools.permutations(plain, 2):
        yield f"item.{first} and item.{second}", _joined(first, second)
    if "json" not in words:
        return
    for key, name in itertools.product(
        [word for word in words if word.isidentifier() and word not in item][:6], plain[:2]
    ):
        yield f"{{{key}: item.{name}}} as JSON", _object({key: name})


def _object(keys: Mapping[str, str]) -> Getter:
    return lambda row: json.dumps({key: row[name] for key, name in keys.items()}, ensure_ascii=False)


def _chosen(options: str, place: str) -> Getter:
    return lambda row: row[options][row[place]]


def _joined(first: str, second: str) -> Getter:
    return lambda row: f"{as_text(row[first])} {as_text(row[second])}"


def _asked_for(prompt: str, words: Sequence[str]) -> list[str]:
    """Tags and leads that the prompt or the grader mentions."""
    text = "\n".join([prompt[:MAX_CHARACTERS], *words])
    tags = dict.fromkeys(re.findall(r"<(\w{1,30})>", text))
    leads = dict.fromkeys(re.findall(r"""(?:^|["'`^])([A-Za-z][A-Za-z ]{1,20}:)""", text, re.M))
    return [*(f"<{tag}>{SLOT}</{tag}>" for tag in list(tags)[:3]), *(f"{lead} {SLOT}" for lead in list(leads)[:4])]
