"""Extracts reward functions, and the statements that they need, from a training script without running it."""

import ast
import builtins
import copy
import symtable
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeGuard

from pydantic import FiniteFloat, TypeAdapter

from tunery.sdk.errors import TuneryError
from tunery.sdk.grader_source.definitions import global_names
from tunery.sdk.grader_source.recognising import reward_functions_in

_WEIGHTS: TypeAdapter[list[float] | None] = TypeAdapter(list[FiniteFloat] | None)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# The methods by which a module-level statement changes a constant in place.
_MUTATORS = {"add", "append", "extend", "insert", "update", "setdefault", "sort", "reverse", "remove", "pop", "discard"}


@dataclass(frozen=True)
class Extract:
    """The source that was extracted, with the names and weights of the reward functions in it."""

    source: str
    functions: list[str]
    weights: list[float] | None


def grader_fields(source: str, filename: str, names: Sequence[str] = ()) -> dict[str, Any] | None:
    """Return the `source` of a file's grader, with any `functions` and `weights`. Return None if it does not parse.

    A file whose grader is `grade` is kept whole. From any other, the reward functions are extracted.
    """
    try:
        tree = parse(source)
        if not names and not is_trainer_script(tree) and defines_grade(tree):
            return {"source": source}
        found = extract(source, filename, names)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if list(names) == ["grade"]:
        return {"source": found.source}
    return {"source": found.source, "functions": found.functions, "weights": found.weights}


def parse(source: str) -> ast.Module:
    """Parse a script. Reward functions that a trainer gets as its second argument become its `reward_funcs`."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(name) | ast.Attribute(attr=name), args=[_, functions, *_]):
                if name.endswith(("GRPOTrainer", "RLOOTrainer")):
                    node.keywords.append(ast.keyword("reward_funcs", functions))
    return tree


def defines_grade(tree: ast.Module) -> bool:
    """Return whether the file's grader is `grade`. In a file for verl, that may be only a helper of `compute_score`."""
    nodes = [node for statement in tree.body if not _is_main_block(statement) for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    is_helper = "grade" in used and _sets(tree, "compute_score") and "compute_score" not in used
    grades = [
        node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == "grade"
    ]
    takes_sample = any(parameter.arg == "sample" for node in grades for parameter in node.args.args)
    return _sets(tree, "grade") and (takes_sample or not is_helper)


def _is_main_block(statement: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)


def _sets(tree: ast.Module, name: str) -> bool:
    return any(name in _bound_names(statement) for statement in tree.body)


def is_trainer_script(tree: ast.AST) -> bool:
    """Return whether the code passes `reward_funcs` to something, as a script that trains with TRL does."""
    return any(isinstance(node, ast.keyword) and node.arg == "reward_funcs" for node in ast.walk(tree))


def extract(source: str, filename: str, names: Sequence[str] = ()) -> Extract:
    """Return the named functions of a script, with only the statements that they need.

    With no names, this takes the script's `reward_funcs` and `reward_weights`. If the script has none, it takes every
    function that looks like a reward function.
    """
    tree = parse(source)
    statements = list(_top_level(tree.body))
    functions = list(names)
    weights = None
    if not functions:
        functions, weights = _read_reward_funcs(tree, statements, filename)
    elif is_trainer_script(tree) or _sets(tree, "reward_funcs"):
        # Give the named functions the weights that the script gives them. Naming the functions is the user's remedy
        # for a script whose `reward_funcs` cannot be read, so that is no error here.
        with suppress(TuneryError, KeyError):
            all_functions, all_weights = _read_reward_funcs(tree, list(statements), filename)
            weights = all_weights and [dict(zip(all_functions, all_weights, strict=False))[name] for name in functions]
    bound_names = {name for statement in statements for name in _bound_names(statement)}
    missing = [name for name in functions if name not in bound_names]
    if missing and not any(map(_imports_all_of_trls_rewards, statements)):
        raise TuneryError(
            f"{filename} has no {missing[0]} at its top level. Define each function there, and name the functions, "
            f"as in {filename}:first,second."
        )

    # Index the statements by the names that they bind or change.
    imported = {name for statement in statements if _is_import(statement) for name in _bound_names(statement)}
    helpers = {statement.name: statement for statement in statements if isinstance(statement, ast.FunctionDef)}
    setters: dict[str, list[int]] = {}
    for index, statement in enumerate(statements):
        changed = {*_mutated_names(statement), *_changed_by_helpers(statement, helpers)} - imported
        for name in _bound_names(statement) | changed:
            setters.setdefault(name, []).append(index)

    # Keep the statements that set the functions, then the statements that set what those use, and so on.
    needed_names = set(functions)
    names_to_visit = list(functions)
    kept = set[int]()
    while names_to_visit:
        for index in set(setters.get(names_to_visit.pop(), [])) - kept:
            kept.add(index)
            new_names = _used_names(statements[index]) - needed_names
            names_to_visit += new_names
            needed_names |= new_names

    for index in kept:
        statement = statements[index]
        nodes_run = [statement, *_called_helpers(statement, helpers)]
        if not isinstance(statement, _DEFINITIONS) and any(map(is_trainer_script, nodes_run)):
            raise TuneryError(
                f"{filename}, line {statement.lineno}: this sets something that the functions use, and also trains. "
                "Move the setting to a line of its own."
            )
    # A name that no statement sets, and that is not built in, can only come from `import *`.
    if needed_names - setters.keys() - vars(builtins).keys() - {"__file__"}:
        kept.update(setters.get("*", []))
    kept_statements = [
        statement for index, statement in enumerate(statements) if index in kept or _is_future_import(statement)
    ]
    return Extract(_to_source(kept_statements, needed_names, source), functions, weights)


def _top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the script's top-level statements.

    A block that only wraps its statements is opened, so that one statement can be kept without the others. Such blocks
    are `if __name__ == ...`, a `with` around the training, and a `try` around several imports.
    """
    for statement in body:
        if _is_main_block(statement) or (isinstance(statement, ast.With) and is_trainer_script(statement)):
            yield from _top_level(statement.body)
        elif isinstance(statement, ast.Try) and all(map(_is_import, statement.body)) and len(statement.body) > 1:
            for one_import in statement.body:
                one_try = copy.copy(statement)
                one_try.body = [one_import]
                yield one_try
        else:
            yield statement


def _keyword_value(tree: ast.Module, name: str) -> ast.expr | None:
    """Return the last value that the script passes as the keyword argument `name`, or None if it passes none.

    A file with no trainer may set `reward_funcs` and `reward_weights` as variables instead.
    A variable that holds a list is replaced by that list. Raises ValueError if the script sets or changes the value in
    some other way.
    """
    nodes = list(ast.walk(tree))
    if any(
        (isinstance(node, ast.Attribute) and node.attr == name)
        or (isinstance(node, ast.Constant) and node.value == name)
        for node in nodes
    ):
        raise ValueError(name)
    arguments = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == name]
    value = max(arguments, key=lambda node: node.lineno, default=None)
    if not is_trainer_script(tree) and _sets(tree, name) and _sets(tree, "reward_funcs"):
        value = ast.Name(name, lineno=1)
    if not isinstance(value, ast.Name):
        return value
    changes = [
        node
        for node in nodes
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr)
        and value.id in {*_bound_names(node), *_mutated_names(node)}
    ]
    if len(changes) > 1 or any(isinstance(change.value, ast.ListComp | ast.BinOp) for change in changes):
        raise ValueError(name)
    return changes[0].value if changes and isinstance(changes[0].value, ast.List | ast.Tuple) else value


def _called_helpers(statement: ast.stmt, helpers: Mapping[str, ast.FunctionDef]) -> list[ast.FunctionDef]:
    """Return the script's own functions that run because the statement calls them."""
    callees = [node.func for node in _in_module_scope(statement) if isinstance(node, ast.Call)]
    return [helpers[callee.id] for callee in callees if isinstance(callee, ast.Name) and callee.id in helpers]


def _changed_by_helpers(statement: ast.stmt, helpers: Mapping[str, ast.FunctionDef]) -> Iterator[str]:
    """Yield the global names that are changed by the helpers that the statement calls."""
    for helper in _called_helpers(statement, helpers):
        local_names = {name for inner in helper.body for name in _bound_names(inner)}
        local_names |= {parameter.arg for parameter in helper.args.args}
        yield from (name for inner in helper.body for name in _mutated_names(inner) if name not in local_names)
        yield from (name for node in ast.walk(helper) if isinstance(node, ast.Global) for name in node.names)


def _read_reward_funcs(
    tree: ast.Module, statements: list[ast.stmt], filename: str
) -> tuple[list[str], list[float] | None]:
    """Return the names and weights of the reward functions that the script itself chooses.

    A function that the script builds in place, such as a lambda, or lists twice, is named by
    an assignment added to `statements`.
    """
    advice = f"Name the functions, as in {filename}:first,second."
    try:
        functions_node = _keyword_value(tree, "reward_funcs")
        weights_node = _keyword_value(tree, "reward_weights")
        weights = _WEIGHTS.validate_python(ast.literal_eval(weights_node)) if weights_node else None
    except (ValueError, TypeError):
        problem = f"The reward functions or weights of {filename} cannot be read without running it."
        raise TuneryError(f"{problem} {advice} To give weights too, use the SDK's RewardFunctions.") from None
    if not functions_node:
        return reward_functions_in(statements, filename), None
    functions = []
    elements = functions_node.elts if isinstance(functions_node, ast.List | ast.Tuple) else [functions_node]
    for number, element in enumerate(elements, start=1):
        if isinstance(element, ast.Name) and element.id not in functions:
            functions.append(element.id)
        elif isinstance(element, ast.Name | ast.Call | ast.Lambda | ast.Attribute):
            name = f"reward_{number}"
            functions.append(name)
            statements.append(ast.Assign([ast.Name(name, ast.Store())], element, lineno=element.lineno))
        elif isinstance(element, ast.Constant):
            raise TuneryError(f"{filename}, line {element.lineno}: a reward model cannot be a grader. {advice}")
        else:
            raise TuneryError(f"{filename}, line {element.lineno}: this cannot be read without running it. {advice}")
    if not functions:
        raise TuneryError(f"{filename}, line {functions_node.lineno}: reward_funcs is empty. {advice}")
    return functions, weights


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _imports_all_of_trls_rewards(statement: ast.stmt) -> bool:
    return _is_import(statement) and ast.unparse(statement) == "from trl.rewards import *"


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _in_module_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node and its descendants, without entering definitions, lambdas or comprehension clauses."""
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _in_module_scope(child)


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _bound_names(statement: ast.stmt) -> set[str]:
    """Return the module-level names that the statement assigns, defines or imports."""
    names = set()
    for node in _in_module_scope(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(_name_of(node))
        elif isinstance(node, _DEFINITIONS):
            names.add(node.name)
    return names


def _mutated_names(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that the statement changes in place, as `TABLE[key] = ...` and `WORDS.add(...)` do."""
    for node in _in_module_scope(statement):
        stores = isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stores or (isinstance(node, ast.Attribute) and node.attr in _MUTATORS):
            while isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id


def _used_names(statement: ast.stmt) -> set[str]:
    """Return the global names that the statement uses."""
    if _is_import(statement):
        return set()
    return set(global_names(symtable.symtable(ast.unparse(statement), "script", "exec")))


def _to_source(statements: Sequence[ast.stmt], needed_names: set[str], source: str) -> str:
    """Return the statements as source, without the imports that are not needed.

    Each statement keeps its line number where it can, so that a traceback points to the right line of the script.
    """
    original = source.split("\n")
    lines: list[str] = []
    for statement in statements:
        first_line = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
        lines += [""] * (first_line - 1 - len(lines))
        if isinstance(statement, ast.Import | ast.ImportFrom) and not _is_future_import(statement):
            statement.names = [alias for alias in statement.names if _name_of(alias) in {*needed_names, "*"}]
        # A definition that is not indented is copied as it was written, with its comments.
        if isinstance(statement, _DEFINITIONS) and not statement.col_offset:
            lines += original[first_line - 1 : statement.end_lineno]
        else:
            lines += ast.unparse(statement).split("\n")
    return "\n".join(lines) + "\n"
