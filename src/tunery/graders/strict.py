"""The ready-made checks on text. Each refuses an answer that hedges, since training would find that hole."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from tunery.graders.variables import VariableError, as_text

MAX_CHARACTERS = 200_000
LONGEST_WORD = 40  # or words run together would count as one
# Read in the few words before a figure, and in those just after it, within its own clause.
_DOUBT_BEFORE = re.compile(
    r"\b(not|never|neither|nor|cannot|or|except|unless|maybe|perhaps|probably|possibly|wrong|incorrect|false|isnt|than|instead)\b|n't\b"
)
_DOUBT_AFTER = re.compile(
    r"\W*(or|maybe|perhaps|(is|does|would be) ?(wrong|incorrect|false|n[o']t "
    r"(apply|relevant|applicable|right|correct|the|it)))\b"
)
# Scripts that put no spaces between words, and so are matched character by character.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\u0e00-\u0e7f"
_NUMBER = r"(?:(?<![a-z.])\.)?\d(?:[\d,.']*\d)?"
_CURRENCIES = {
    "usd": "$ us$ dollar dollars",
    "cad": "$ c$ ca$ dollar dollars",
    "aud": "$ a$ au$ dollar dollars",
    "eur": "€ euro euros",
    "gbp": "£ pound pounds",
    "jpy": "¥ yen",
    "cny": "¥ yuan rmb",
    "inr": "₹ rs rupee rupees",
    "pkr": "rs rupee rupees",
}
_UNIT = r"[a-z]{0,2}[$€£¥₹]|[a-z]+"
_VAGUE_BEFORE = re.compile(
    r"\b(over|under|least|most|about|around|approximately|roughly|nearly|almost|up to|minus|negative|no)\b|[<>~≈]"
)
_VAGUE_AFTER = re.compile(r" ?([a-z]+ )?(thousand|million|billion|lakh|crore|hundred|cents?|k|mm?|bn?)\b| ?[%+]")
_CLAUSE = r"\d+(?:\.\d+)*[a-z]?(?:\s?\((?:[a-z]|[ivx]{1,4}|\d{1,2})\))*"
_CITATION = re.compile(rf"(?:\b(?:clause|section|article|paragraph|rule)s?|§§?):? ?({_CLAUSE})")
_MORE_CLAUSES = re.compile(rf" ?(?:, and|,|and|&|/|-|to|or) ?({_CLAUSE})(?![\w%]| (?:day|week|month|year|hour))")
_LOOSE_CLAUSE = re.compile(rf"(?<![\w$€£.])(?=\d+(?:\.\d|\()){_CLAUSE}")


def normal(text: str) -> str:
    """Without case, invisible characters, look-alike forms or runs of white space."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'").replace("\u2212", "-")
    return " ".join("".join(c for c in folded if unicodedata.category(c) != "Cf").split())


def unfenced(text: str) -> str:
    """What is inside a code fence, if the text is one and nothing else."""
    fenced = re.fullmatch(r"```(?:(?:json|sql|sqlite)\b|\w*[ \r]*\n)?(.*)```", text.strip(), re.S | re.I)
    return (fenced[1] if fenced else text).strip()


def amount(answer: str, reference: object, currency: str | None, tolerance: float) -> float:
    wanted, units = (
        (Decimal(str(reference)), set[str]()) if type(reference) in (int, float) else _money(as_text(reference))
    )
    names = {normal(currency)} if currency else units
    by_symbol = [code for code, others in _CURRENCIES.items() if names & set(others.split())]
    code = next(iter([*sorted(names & _CURRENCIES.keys()), *by_symbol, *sorted(names)]), "")
    if wanted is None or not wanted.is_finite() or not code:
        raise VariableError(
            f"The reference {reference!r:.100} needs one amount, and a currency in it or in `currency`."
        )
    stated, beside = _money(answer)
    ours = {code, *_CURRENCIES.get(code, "").split()}
    foreign = {name for pair in _CURRENCIES.items() for name in " ".join(pair).split()} - ours
    if stated is None or not beside & ours:
        return 0.0
    before, _, after = re.split(f"({_NUMBER})", text := normal(answer).replace("*", ""))
    codes = {
        (first or second).lower() for first, second in re.findall(r"\b([A-Z]{3})\W{0,3}\d|\d ?([A-Z]{3})\b", answer)
    }
    other_currency = foreign & set(re.findall(_UNIT, text)) or codes - ours
    after = re.sub(rf"^ ?({'|'.join(map(re.escape, ours))})\b", "", after[:80])
    near = _words_before(before, 5)
    vague = _VAGUE_BEFORE.search(_words_before(before, 3)) or _VAGUE_AFTER.match(after)
    hedged = _DOUBT_BEFORE.search(near) or _DOUBT_AFTER.match(after)
    return float(not (other_currency or vague or hedged) and abs(stated - wanted) <= Decimal(str(tolerance)))


def _words_before(text: str, count: int) -> str:
    """Within the last clause, so that "No problem, ..." denies nothing."""
    return " ".join(re.split(r"[,.;:!?] ", text[-200:])[-1].split()[-count:])


def _money(text: str) -> tuple[Decimal | None, set[str]]:
    """The text's only number, and the words or symbols on either side of it."""
    before, *rest = re.split(f"({_NUMBER})", normal(text).replace("*", ""))
    if len(rest) != 2 or len(rest[0]) > 40:
        return None, set()
    number, after = rest[0].replace("'", ""), rest[1]
    lead = re.search(rf"(-?)({_UNIT})?\.? ?(-?)$", before[-40:])
    trail = re.match(rf" ?(?:us |u\.s\. )?({_UNIT})", after)
    if re.fullmatch(r"\d+|\d*\.\d+|\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?", number):
        digits = number.replace(",", "")
    elif re.fullmatch(r"\d+,\d{1,2}|\d{1,3}(\.\d{3})+(,\d{1,2})?", number):
        digits = number.replace(".", "").replace(",", ".")
    else:
        return None, set()
    sign = "-" if lead and (lead[1] or lead[3]) else ""
    return Decimal(sign + digits), {unit for unit in (lead and lead[2], trail and trail[1]) if unit}


def json_match(answer: str, reference: object) -> float:
    try:
        wanted = json.loads(reference) if isinstance(reference, str) else reference
    except (ValueError, RecursionError):
        wanted = None
    if not isinstance(wanted, dict) or not wanted:
        raise VariableError(f"The reference {reference!r:.100} is not a JSON object with fields.")
    try:
        given = json.loads(unfenced(answer), object_pairs_hook=_without_repeats)
        expected, found = dict(_fields(wanted)), dict(_fields(given)) if isinstance(given, dict) else {}
    except (ValueError, RecursionError):
        return 0.0
    right = {path for path in expected.keys() & found.keys() if expected[path] == found[path]}
    # A field that is rightly empty earns nothing, or sparse rows would reward an answer that is all empty.
    idle = {path for path in right if expected[path] is None}
    counted = (expected.keys() | found.keys()) - idle
    return len(right - idle) / len(counted) if counted else 1.0


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    if isinstance(value, dict) and (value or not path):
        for name, inner in value.items():
            yield from _fields(inner, (*path, name))
    else:
        yield path, _comparable(value)


def _comparable(value: Any) -> object:
    """3, 3.0 and "3" are one value, but "007" stays text. Every kind of empty is None."""
    if isinstance(value, list):
        return [_comparable(each) for each in value] or None
    if isinstance(value, dict):
        return {name: _comparable(each) for name, each in value.items()} or None
    text = "" if value is None else normal(as_text(value))
    return Decimal(text) if re.fullmatch(r"-?(0|[1-9]\d{0,40})(\.\d{1,40})?", text) else text or None


def citation(answer: str, reference: object) -> float:
    listed = " , ".join(map(as_text, reference)) if isinstance(reference, list) else as_text(reference)
    if not (wanted := _clauses(normal(listed))):
        raise VariableError(f"The reference {reference!r:.100} names no clause, such as 4.2(b).")
    text = re.sub(r"[*_`]", "", normal(answer))
    if re.fullmatch(rf"{_CLAUSE}(?:\s*(?:,|and)\s*{_CLAUSE})*\.?", text):
        return float(_clauses(text) == wanted)
    cited = set()
    for found in [*_CITATION.finditer(text), *_LOOSE_CLAUSE.finditer(text)]:
        end, before = found.end(), _words_before(text[max(0, found.start() - 200) : found.start()], 4)
        cited |= _clauses(found[0])
        while len(cited) <= len(wanted) and (more := _MORE_CLAUSES.match(text, end)) and end < found.end() + 400:
            end, cited = more.end(), cited | _clauses(more[1])
        # "Not allowed under clause 4" is an answer; "not clause 4" is a denial.
        governed = re.search(r"\b(under|by|per|in|to|of|see)( (clause|section|article|paragraph|rule)s?)?$", before)
        denied = _DOUBT_BEFORE.search("" if governed else before) or re.search(r"\bnot (under|in|per)( \w+)?$", before)
        if denied or _DOUBT_AFTER.match(text[end : end + 40]) or len(cited) > len(wanted):
            return 0.0
    return float(cited == wanted)


def _clauses(text: str) -> set[str]:
    return {clause.replace(" ", "") for clause in re.findall(_CLAUSE, text)}


def within_length(answer: str, max_words: int | None, max_characters: int | None) -> float:
    words = len(re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,{LONGEST_WORD}}}", answer))
    return float(0 < words <= (max_words or words) and len(answer) <= (max_characters or len(answer)))


def avoids(answer: str, phrases: Sequence[str]) -> float:
    """Whole words only, whatever punctuation or emphasis stands between them."""
    text = normal(answer)
    spaced = _words(text)
    return float(
        not any(words in spaced if (words := _words(each)).strip() else each in text for each in map(normal, phrases))
    )


def _words(text: str) -> str:
    """A symbol counts as a word, so that 100% is not 100, and a vowel sign stays in its word."""

    def spaced(character: str) -> str:
        kind = unicodedata.category(character)[0]
        if re.match(f"[{_UNSPACED}%#&@]", character) or (kind == "S" and character not in "`~"):
            return f" {character} "
        return character if kind in "LMN" else " "

    return f" {' '.join(text.translate({ord(each): spaced(each) for each in set(text)}).split())} "
