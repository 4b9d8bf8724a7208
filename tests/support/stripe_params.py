"""Parses a request to Stripe, and checks it against the SDK's own type for its parameters."""

import re
import sys
import types
import typing
from decimal import Decimal, InvalidOperation
from functools import cache
from urllib.parse import parse_qsl

from stripe import RequestOptions
from typing_extensions import get_type_hints, is_typeddict


class InvalidError(Exception):
    pass


def parse(form, kind):
    tree = {}
    for name, value in parse_qsl(form, keep_blank_values=True):
        *parents, last = re.findall(r"[^\[\]]+", name)
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value
    return _checked(tree, kind, "")


@cache
def _fields(kind):
    """Return a parameter type's fields, without the SDK's own options, which it sends as headers."""
    own = {name: hint for name, hint in kind.__annotations__.items() if name not in RequestOptions.__annotations__}
    return get_type_hints(type("Own", (), {"__annotations__": own}), vars(sys.modules[kind.__module__]))


def _checked(value, kind, where):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        # The SDK leaves its lists of values open, for those that a later API adds.
        listed = any(typing.get_origin(each) is typing.Literal and typing.get_args(each) != ("",) for each in arguments)
        errors = []
        for option in arguments:
            try:
                if not (listed and option is str):
                    return _checked(value, option, where)
            except InvalidError as error:
                errors.append(error)
        raise errors[0]
    if isinstance(value, dict):
        if is_typeddict(kind):
            if wrong := (set(value) - set(_fields(kind))) | (kind.__required_keys__ - set(value)):
                raise InvalidError(f"Unknown or missing parameter: {where}{sorted(wrong)}")
            return {name: _checked(each, _fields(kind)[name], f"{where}[{name}]") for name, each in value.items()}
        if origin is list and all(map(str.isdecimal, value)):
            return [_checked(each, arguments[0], where) for each in value.values()]
        if origin is dict:
            return {name: _checked(each, arguments[1], where) for name, each in value.items()}
    elif kind is str or (origin is typing.Literal and value in arguments):
        return value
    elif kind is bool and value in ("true", "false"):
        return value == "true"
    elif kind in (int, Decimal):
        try:
            return kind(value)
        except (ValueError, InvalidOperation):
            pass
    raise InvalidError(f"Invalid value for {where}: {value!r}")
