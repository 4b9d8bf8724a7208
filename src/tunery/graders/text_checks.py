"""The text checks behind the `amount`, `json_match`, `citation`, `length` and `forbidden` graders.

Each returns a score from 0 to 1. They are strict: an answer that hedges or lists several candidates scores 0, because
training would otherwise teach the model to answer that way.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from tunery.graders.variables import VariableError, as_text

MAX_CHARACTERS = 200_000
LONGEST_WORD = 40  # a longer run of characters counts as several words, so that leaving out spaces gains nothing
_PIECE_CHARACTERS = 256
_MAX_ACCENTS = 30
# Words that deny or doubt a figure. They are looked for just before it and just after it, within its own phrase.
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
# Words and signs that make an amount approximate or change its value, as in "about $5" or "$5 million".
_VAGUE_BEFORE = re.compile(
    r"\b(over|under|least|most|about|around|approximately|roughly|nearly|almost|up to|minus|negative|no)\b|[<>~≈]"
)
_VAGUE_AFTER = re.compile(r" ?([a-z]+ )?(thousand|million|billion|lakh|crore|hundred|cents?|k|mm?|bn?)\b| ?[%+]")
# The number of a clause in a document, such as 4.2(b).
_CLAUSE = r"\d+(?:\.\d+)*[a-z]?(?:\s?\((?:[a-z]|[ivx]{1,4}|\d{1,2})\))*"
_CITATION = re.compile(rf"(?:\b(?:clause|section|article|paragraph|rule)s?|§§?):? ?({_CLAUSE})")
# A further clause in a list, as in "clauses 4 and 5", but not the 5 of "clause 4, 5 days".
_MORE_CLAUSES = re.compile(rf" ?(?:, and|,|and|&|/|-|to|or) ?({_CLAUSE})(?![\w%]| (?:day|week|month|year|hour))")
# A clause with no word such as "section" before it. It needs a dot or a bracket to tell it from other numbers.
_BARE_CLAUSE = re.compile(rf"(?<![\w$€£.])(?=\d+(?:\.\d|\()){_CLAUSE}")


def normalise(text: str) -> str:
    """Normalise text for comparison: fold case and look-alike forms, drop invisible characters, collapse spaces."""
    composed = "".join(unicodedata.normalize("NFKC", piece) for piece in _pieces(text))
    folded = composed.casefold().replace("\u2019", "'").replace("\u2212", "-")
    invisible = {ord(character): None for character in set(folded) if unicodedata.category(character) == "Cf"}
    return " ".join(folded.translate(invisible).split())


def _pieces(text: str) -> Iterator[str]:
    """Yield the text in short pieces, since normalising a run of accents takes time with the square of its length.

    A character is parted from its accents only if it has more than any language gives it.
    """
    start = 0
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        limit = min(len(text), end + _MAX_ACCENTS)
        while end < limit and _joins_previous(text[end]):
            end += 1
        yield text[start:end]
        start = end


def _joins_previous(character: str) -> bool:
    """Say whether a character may combine with the one before it, as an accent or a Hangul vowel or final does."""
    first = unicodedata.normalize("NFKD", character)[0]
    return unicodedata.category(first)[0] == "M" or "\u1160" <= first <= "\u11ff"


def unfenced(text: str) -> str:
    """Return the contents of a Markdown code fence if the whole text is one, and otherwise the text, stripped."""
    fenced = re.fullmatch(r"```(?:(?:json|sql|sqlite)\b|\w*[ \r]*\n)?(.*)```", text.strip(), re.S | re.I)
    return (fenced[1] if fenced else text).strip()


def amount(answer: str, reference: object, currency: str | None, tolerance: float) -> float:
    """Score 1 if the answer states one amount, without hedging, that equals the reference in value and currency."""
    expected, units = (
        (Decimal(str(reference)), set[str]()) if type(reference) in (int, float) else _money(as_text(reference))
    )
    code = _currency_code({normalise(currency)} if currency else units)
    if expected is None or not expected.is_finite() or not code:
        raise VariableError(
            f"The reference {reference!r:.100} needs one amount, and a currency in it or in `currency`."
        )
    stated, stated_units = _money(answer)
    right_units = {code, *_CURRENCIES.get(code, "").split()}
    if stated is None or not stated_units & right_units or _names_other_currency(answer, right_units):
        return 0.0
    before, after = re.split(_NUMBER, _without_emphasis(answer))
    after = re.sub(rf"^ ?({'|'.join(map(re.escape, right_units))})\b", "", after[:80])
    vague = _VAGUE_BEFORE.search(_last_words(before, 3)) or _VAGUE_AFTER.match(after)
    hedged = _DOUBT_BEFORE.search(_last_words(before, 5)) or _DOUBT_AFTER.match(after)
    return float(not (vague or hedged) and abs(stated - expected) <= Decimal(str(tolerance)))


def _currency_code(units: set[str]) -> str:
    """Return the code of the currency that the units (such as "usd", "$" or "euros") name, or "" if there are none.

    A symbol that several currencies share means the first in `_CURRENCIES`. An unknown unit serves as its own code.
    """
    by_symbol = [code for code, symbols in _CURRENCIES.items() if units & set(symbols.split())]
    return [*sorted(units & _CURRENCIES.keys()), *by_symbol, *sorted(units), ""][0]


def _names_other_currency(answer: str, right_units: set[str]) -> bool:
    """Say whether the answer has another currency that we know, or any other three capitals beside a number."""
    known_units = {unit for pair in _CURRENCIES.items() for unit in " ".join(pair).split()}
    units = known_units & set(re.findall(_UNIT, _without_emphasis(answer)))
    for leading, trailing in re.findall(r"\b([A-Z]{3})\W{0,3}\d|\d ?([A-Z]{3})\b", answer):
        units.add((leading or trailing).lower())
    return not units <= right_units


def _without_emphasis(text: str) -> str:
    return normalise(text).replace("*", "")


def _last_words(text: str, count: int) -> str:
    """Return the last words of the text's last phrase, so that the "no" of "No problem, it is $5" denies nothing."""
    return " ".join(re.split(r"[,.;:!?] ", text[-200:])[-1].split()[-count:])


def _money(text: str) -> tuple[Decimal | None, set[str]]:
    """Return the text's only number, and the words or symbols on either side of it that may name its currency.

    The number is None if the text has none, or more than one.
    """
    before, *rest = re.split(f"({_NUMBER})", _without_emphasis(text))
    if len(rest) != 2 or len(rest[0]) > 40:
        return None, set()
    number, after = rest
    number = number.replace("'", "")
    lead = re.search(rf"(-?)({_UNIT})?\.? ?(-?)$", before[-40:])
    trail = re.match(rf" ?(?:us |u\.s\. )?({_UNIT})", after)
    if re.fullmatch(r"\d+|\d*\.\d+|\d{1,3}(,\d{2,3})*,\d{3}(\.\d+)?", number):  # as in 1,200.50
        digits = number.replace(",", "")
    elif re.fullmatch(r"\d+,\d{1,2}|\d{1,3}(\.\d{3})+(,\d{1,2})?", number):  # as in 1.200,50
        digits = number.replace(".", "").replace(",", ".")
    else:
        return None, set()
    sign = "-" if lead and (lead[1] or lead[3]) else ""
    return Decimal(sign + digits), {unit for unit in (lead and lead[2], trail and trail[1]) if unit}


def json_match(answer: str, reference: object) -> float:
    """Return the share of fields, over both JSON objects, on which the answer and the reference agree."""
    reference_object = parse_json(reference) if isinstance(reference, str) else reference
    if not isinstance(reference_object, dict) or not reference_object:
        raise VariableError(f"The reference {reference!r:.100} is not a JSON object with fields.")
    try:
        answer_object = json.loads(unfenced(answer), object_pairs_hook=_without_repeats)
        expected = dict(_fields(reference_object))
        actual = dict(_fields(answer_object)) if isinstance(answer_object, dict) else {}
    except (ValueError, RecursionError):
        return 0.0
    right = {path for path in expected.keys() & actual.keys() if expected[path] == actual[path]}
    # A field that is rightly empty earns nothing, or sparse rows would reward an answer that is all empty.
    rightly_empty = {path for path in right if expected[path] is None}
    counted = (expected.keys() | actual.keys()) - rightly_empty
    return len(right - rightly_empty) / len(counted) if counted else 1.0


def parse_json(text: str) -> object:
    """Return the parsed JSON, or None if the text is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) != len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], object]]:
    """Yield the path and the comparable value of every leaf of a JSON object. A list is one leaf."""
    if isinstance(value, dict) and (value or not path):
        for name, inner in value.items():
            yield from _fields(inner, (*path, name))
    else:
        yield path, _comparable(value)


def _comparable(value: Any) -> object:
    """Normalise a JSON value: 3, 3.0 and "3" become one number, "007" stays text, and anything empty becomes None."""
    if isinstance(value, list):
        return list(map(_comparable, value)) or None
    if isinstance(value, dict):
        return {name: _comparable(inner) for name, inner in value.items()} or None
    text = "" if value is None else normalise(as_text(value))
    return Decimal(text) if re.fullmatch(r"-?(0|[1-9]\d{0,40})(\.\d{1,40})?", text) else text or None


def citation(answer: str, reference: object) -> float:
    """Score 1 if the answer cites exactly the reference's clauses, and denies or doubts none of them."""
    listed = " , ".join(map(as_text, reference)) if isinstance(reference, list) else as_text(reference)
    expected = _clauses(normalise(listed))
    if not expected:
        raise VariableError(f"The reference {reference!r:.100} names no clause, such as 4.2(b).")
    text = re.sub(r"[*_`]", "", normalise(answer))
    if re.fullmatch(rf"{_CLAUSE}(?:\s*(?:,|and)\s*{_CLAUSE})*\.?", text):  # nothing but a list of clauses
        return float(_clauses(text) == expected)
    cited = set()
    for match in [*_CITATION.finditer(text), *_BARE_CLAUSE.finditer(text)]:
        start, end = match.span()
        cited |= _clauses(match[0])
        while len(cited) <= len(expected) and end < match.end() + 400 and (more := _MORE_CLAUSES.match(text, end)):
            cited |= _clauses(more[1])
            end = more.end()
        before = _last_words(text[max(0, start - 200) : start], 4)
        if _denies_clause(before) or _DOUBT_AFTER.match(text[end : end + 40]) or len(cited) > len(expected):
            return 0.0
    return float(cited == expected)


def _denies_clause(before: str) -> bool:
    """Say whether the words before a citation deny it: "not clause 4" does, "not allowed under clause 4" does not."""
    if re.search(r"\bnot (under|in|per)( \w+)?$", before):
        return True
    preposition = re.search(r"\b(under|by|per|in|to|of|see)( (clause|section|article|paragraph|rule)s?)?$", before)
    return not preposition and bool(_DOUBT_BEFORE.search(before))


def _clauses(text: str) -> set[str]:
    return {clause.replace(" ", "") for clause in re.findall(_CLAUSE, text)}


def within_length(answer: str, max_words: int | None, max_characters: int | None) -> float:
    """Score 1 if the answer has at least one word and is within both limits."""
    words = len(re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,{LONGEST_WORD}}}", answer))
    return float(0 < words <= (max_words or words) and len(answer) <= (max_characters or len(answer)))


def avoids(answer: str, phrases: Sequence[str]) -> float:
    """Score 1 if the answer has none of the phrases as whole words, ignoring punctuation or emphasis between them."""
    text = normalise(answer)
    text_words = _words(text)
    for phrase in map(normalise, phrases):
        words = _words(phrase)
        # A phrase that is all punctuation has no words, and is looked for as it is.
        present = words in text_words if words.strip() else phrase in text
        if present:
            return 0.0
    return 1.0


def _words(text: str) -> str:
    """Return the text's words, with one space before and after each.

    A symbol counts as a word, so that 100% is not 100, and a vowel sign stays in its word.
    """

    def spaced(character: str) -> str:
        kind = unicodedata.category(character)[0]
        if re.match(f"[{_UNSPACED}%#&@]", character) or (kind == "S" and character not in "`~"):
            return f" {character} "
        return character if kind in "LMN" else " "

    table = {ord(character): spaced(character) for character in set(text)}
    return f" {' '.join(text.translate(table).split())} "
