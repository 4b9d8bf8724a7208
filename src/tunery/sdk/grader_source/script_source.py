"""Takes functions out of a training script, with what they use, and runs none of it."""

import ast
import builtins
import copy
import symtable
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic import FiniteFloat, TypeAdapter

from tunery.sdk.errors import TuneryError
from tunery.sdk.grader_source.function_source import global_names

_WEIGHTS: TypeAdapter[list[float] | None] = TypeAdapter(list[FiniteFloat] | None)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# Methods by which a module-level statement fills a constant in.
_FILLING = {"add", "append", "extend", "insert", "update", "setdefault", "sort", "reverse", "remove", "pop", "discard"}


@dataclass(frozen=True)
class Extract:
    source: str
    functions: list[str]
    weights: list[float] | None


def defines_grade(tree: ast.Module) -> bool:
    return any("grade" in _bound(statement) for statement in tree.body)


def is_trainer_script(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.keyword) and node.arg == "reward_funcs" for node in ast.walk(tree))


def extract(source: str, filename: str, names: Sequence[str] = ()) -> Extract:
    """With no names, it takes the script's `reward_funcs` and `reward_weights`, or all that look like TRL's."""
    tree = ast.parse(source)
    statements, weights = list(_top_level(tree.body)), None
    if not (functions := list(names)):
        functions, weights = _chosen_by(tree, statements, filename)
    elif is_trainer_script(tree):
        with suppress(TuneryError, KeyError):  # names are the way out where the script cannot be read
            listed, all_weights = _chosen_by(tree, list(statements), filename)
            weights = all_weights and [dict(zip(listed, all_weights, strict=False))[name] for name in functions]
    bound = [_bound(statement) for statement in statements]
    if missing := [name for name in functions if not any(name in each for each in bound)]:
        raise TuneryError(f"{filename} has no {missing[0]} at its top level.")
    imported = {name for each, names in zip(statements, bound, strict=True) if _is_import(each) for name in names}
    by_name: dict[str, list[int]] = {}
    helpers = {each.name: each for each in statements if isinstance(each, ast.FunctionDef)}
    for at, statement in enumerate(statements):
        for name in bound[at] | ({*_filled(statement), *_set_by_calling(statement, helpers)} - imported):
            by_name.setdefault(name, []).append(at)
    needed, waiting, kept = set(functions), list(functions), set[int]()
    while waiting:
        for at in set(by_name.get(waiting.pop(), [])) - kept:
            kept.add(at)
            waiting += (new := _used(statements[at]) - needed)
            needed |= new
    for each in (statements[at] for at in kept if not isinstance(statements[at], _DEFINITIONS)):
        if any(is_trainer_script(node) for node in [each, *_called(each, helpers)]):
            message = (
                "this sets something that the functions use, and also trains. Move the setting to a line of its own."
            )
            raise TuneryError(f"{filename}, line {each.lineno}: {message}")
    if needed - by_name.keys() - vars(builtins).keys() - {"__file__"}:  # it can only come from `import *`
        kept.update(by_name.get("*", []))
    kept.update(
        at for at, each in enumerate(statements) if isinstance(each, ast.ImportFrom) and each.module == "__future__"
    )
    return Extract(_written([statements[at] for at in sorted(kept)], needed, source), functions, weights)


def _top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Blocks that only wrap their statements are opened, so that one of those can be taken without the others."""
    for statement in body:
        if (isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)) or (
            isinstance(statement, ast.With) and is_trainer_script(statement)
        ):
            yield from _top_level(statement.body)
        elif isinstance(statement, ast.Try) and all(map(_is_import, statement.body)) and len(statement.body) > 1:
            for each in statement.body:
                (alone := copy.copy(statement)).body = [each]
                yield alone
        else:
            yield statement


def _keyword(tree: ast.Module, name: str) -> ast.expr | None:
    """The last value that the script passes under that name, looked up if it is a variable that holds a list.

    Raises ValueError if the script sets or changes it in some other way.
    """
    nodes = list(ast.walk(tree))
    if any(
        (isinstance(n, ast.Attribute) and n.attr == name) or (isinstance(n, ast.Constant) and n.value == name)
        for n in nodes
    ):
        raise ValueError(name)
    value = max(
        (n.value for n in nodes if isinstance(n, ast.keyword) and n.arg == name), key=lambda n: n.lineno, default=None
    )
    if not isinstance(value, ast.Name):
        return value
    changes = [
        n
        for n in nodes
        if isinstance(n, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr)
        and value.id in {*_bound(n), *_filled(n)}
    ]
    if len(changes) > 1 or any(isinstance(each.value, ast.ListComp | ast.BinOp) for each in changes):
        raise ValueError(name)
    return changes[0].value if changes and isinstance(changes[0].value, ast.List | ast.Tuple) else value


def _called(statement: ast.stmt, helpers: Mapping[str, ast.FunctionDef]) -> list[ast.FunctionDef]:
    calls = [node.func for node in _in_module_scope(statement) if isinstance(node, ast.Call)]
    return [helpers[each.id] for each in calls if isinstance(each, ast.Name) and each.id in helpers]


def _set_by_calling(statement: ast.stmt, helpers: Mapping[str, ast.FunctionDef]) -> Iterator[str]:
    """The constants that a helper fills in when the statement calls it."""
    for helper in _called(statement, helpers):
        own = {name for inner in helper.body for name in _bound(inner)} | {each.arg for each in helper.args.args}
        yield from (name for inner in helper.body for name in _filled(inner) if name not in own)
        yield from (name for node in ast.walk(helper) if isinstance(node, ast.Global) for name in node.names)


def _chosen_by(tree: ast.Module, statements: list[ast.stmt], filename: str) -> tuple[list[str], list[float] | None]:
    """A function that the script makes in place is given a name, by a statement added to `statements`."""
    advice = f"Name the functions, as in {filename}:first,second."
    try:
        given, written_weights = _keyword(tree, "reward_funcs"), _keyword(tree, "reward_weights")
        weights = _WEIGHTS.validate_python(ast.literal_eval(written_weights)) if written_weights else None
    except (ValueError, TypeError):
        problem = f"The reward functions or weights of {filename} cannot be read without running it."
        raise TuneryError(f"{problem} {advice} RewardFunctions takes weights too.") from None
    if not given:
        if not (
            found := [each.name for each in statements if isinstance(each, _DEFINITIONS) and _is_reward_function(each)]
        ):
            raise TuneryError(
                f"{filename} defines neither grade(sample, item) nor a function of `completions` and **kwargs."
            )
        return list(dict.fromkeys(found)), None
    functions = []
    for number, each in enumerate(given.elts if isinstance(given, ast.List | ast.Tuple) else [given], start=1):
        if not isinstance(each, ast.Name | ast.Call | ast.Lambda | ast.Attribute):
            raise TuneryError(f"{filename}, line {each.lineno}: this cannot be read without running it. {advice}")
        functions.append(each.id if isinstance(each, ast.Name) else f"reward_{number}")
        if not isinstance(each, ast.Name):
            statements.append(
                ast.Assign([ast.Name(functions[-1], ast.Store())], each, lineno=each.lineno, col_offset=1)
            )
    if not functions:
        raise TuneryError(f"{filename}, line {given.lineno}: reward_funcs is empty. {advice}")
    return functions, weights


def _is_reward_function(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    if isinstance(node, ast.ClassDef) or node.name.startswith("_"):
        return False
    return bool(node.args.kwarg) and "completions" in [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _in_module_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _in_module_scope(child)


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound(statement: ast.stmt) -> set[str]:
    names = set()
    for node in _in_module_scope(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, (*_DEFINITIONS, ast.alias)):
            names.add(_name_of(node) if isinstance(node, ast.alias) else node.name)
    return names


def _filled(statement: ast.stmt) -> Iterator[str]:
    """The constants that it changes in place, as `TABLE[key] = ...` and `WORDS.add(...)` do."""
    for node in _in_module_scope(statement):
        stores = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stores or (isinstance(node, ast.Attribute) and node.attr in _FILLING):
            while isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id


def _used(statement: ast.stmt) -> set[str]:
    return (
        set()
        if _is_import(statement)
        else set(global_names(symtable.symtable(ast.unparse(statement), "script", "exec")))
    )


def _written(statements: Sequence[ast.stmt], needed: set[str], source: str) -> str:
    """Each statement stays on its own line where it can, so that a traceback points into the script."""
    original, lines = source.split("\n"), list[str]()
    for statement in statements:
        first = min([statement.lineno, *(each.lineno for each in getattr(statement, "decorator_list", []))])
        lines += [""] * (first - 1 - len(lines))
        if isinstance(statement, ast.Import | ast.ImportFrom) and getattr(statement, "module", None) != "__future__":
            statement.names = [alias for alias in statement.names if _name_of(alias) in {*needed, "*"}]
        if isinstance(statement, _DEFINITIONS) and not statement.col_offset:
            lines += original[first - 1 : statement.end_lineno]
        else:
            lines += ast.unparse(statement).split("\n")
    return "\n".join(lines) + "\n"
