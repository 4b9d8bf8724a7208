"""Fills in a grader's `{{ sample... }}` and `{{ item... }}`. What is filled in is never read as a template again."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tunery.schemas.base import InvalidInputError

_VARIABLE = re.compile(r"\{\{([^{}]*)\}\}")
_STEP = r"""\.([^.\[\]]+)|\[(-?\d{1,9})\]|\["([^"]*)"\]|\['([^']*)'\]"""
_PATH = re.compile(rf"(sample|item)((?:{_STEP})*)")
MAX_CHARACTERS = 2 * 1024 * 1024


class VariableError(Exception):
    """A row or a sample lacks what a template names."""


def check(template: str) -> None:
    """Other double braces, such as those of JSON in a rubric, are left as they are."""
    for found in _VARIABLE.findall(template):
        if re.fullmatch(r"\w+(\.\w+)*", found.strip()) and not _PATH.fullmatch(found.strip()):
            raise InvalidInputError(f"grader: {{{{{found:.100}}}}} must start with sample or item", "grader")


def row_variables(templates: Iterable[str]) -> list[str]:
    """Those that every row must have, each as a template of its own."""
    found = {name.strip() for template in templates for name in _VARIABLE.findall(template)}
    return [f"{{{{{name}}}}}" for name in sorted(found) if name.startswith("item") and _PATH.fullmatch(name)]


def value(template: str, names: Mapping[str, Any]) -> Any:
    """A template that is one variable gives its value as it is. Any other gives text."""
    whole = _VARIABLE.fullmatch(template.strip())
    path = _PATH.fullmatch(whole[1].strip()) if whole else None
    return _look_up(path, names) if path else render(template, names)


def render(template: str, names: Mapping[str, Any]) -> str:
    size = 0

    def fill(variable: re.Match[str]) -> str:
        nonlocal size
        text = as_text(_look_up(path, names)) if (path := _PATH.fullmatch(variable[1].strip())) else variable[0]
        if (size := size + len(text)) > MAX_CHARACTERS:
            raise VariableError(f"A template's variables add up to more than {MAX_CHARACTERS:,} characters.")
        return text

    return _VARIABLE.sub(fill, template)


def as_text(found: object) -> str:
    return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)


def _look_up(path: re.Match[str], names: Mapping[str, Any]) -> Any:
    if path[1] not in names:
        raise VariableError(f"{{{{ {path[0]} }}}} cannot be used here.")
    found = names[path[1]]
    for name, index, *quoted in re.findall(_STEP, path[2]):
        try:
            found = found[int(index) if index and isinstance(found, list) else name or "".join(quoted)]
        except (LookupError, TypeError):
            there = f" There are: {', '.join(found):.200}." if isinstance(found, dict) else ""
            raise VariableError(f"{{{{ {path[0]} }}}} does not exist.{there}") from None
    return found
