"""Every command, flag and setting that a message, a help text or the console names exists."""

import ast
import re
from pathlib import Path

import pytest
import typer

import tunery
from tunery.cli.main import app
from tunery.core.settings import Settings
from tunery.schemas.attempts import TOKEN_VARIABLE, URL_VARIABLE

SOURCE = Path(tunery.__file__).parent
CLI = typer.main.get_command(app)
CLIENT_VARIABLES = {"TUNERY_API_KEY", "TUNERY_BASE_URL", "TUNERY_TENANT"}
OTHER_PROGRAMS_FLAGS = {"--only-binary", "--target", "--gpu-memory-utilization", "--data-parallel-size"}


def sentences_in(path):
    """Yield a file's strings that have several words, with `{}` for each value that is filled in."""
    text = path.read_text()
    if path.suffix == ".js":
        yield from (match[2] for match in re.finditer(r"""(["`])(.*?)\1""", text) if " " in match[2])
    elif re.search(r"tunery [a-z]|--[a-z]|TUNERY_|/v1", text):
        parts = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.JoinedStr):
                yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
                parts.update(node.values)
            elif isinstance(node, ast.Constant) and node not in parts and " " in str(node.value).strip():
                yield str(node.value)


@pytest.fixture(scope="module")
def sentences():
    return [text for suffix in ("py", "js") for path in SOURCE.rglob(f"*.{suffix}") for text in sentences_in(path)]


def flags_of(command):
    return {flag for parameter in command.params for flag in [*parameter.opts, *parameter.secondary_opts]}


def all_flags(command):
    return flags_of(command).union(*map(all_flags, getattr(command, "commands", {}).values()))


def exists(line):
    """Return whether the words after `tunery` name a command, and only flags that it has."""
    command = CLI
    for word in line.split():
        if word.startswith("--"):
            if word not in flags_of(command):
                return False
        elif hasattr(command, "commands") and word.islower():
            if word not in command.commands:
                return False
            command = command.commands[word]
    return True


def test_a_made_up_command_or_flag_is_noticed():
    assert exists("--tenant NAME jobs resume {} --budget DOLLARS")
    assert not any(map(exists, ["job list", "jobs restart {}", "jobs resume {} --set", "jobs list --tenant NAME"]))


def test_every_command_exists_with_its_flags(sentences):
    lines = [line for text in sentences for line in re.findall(r"(?<![\w./-])tunery ((?:--)?[a-z][\w {}-]*)", text)]
    assert len(lines) > 50
    assert [line for line in lines if not exists(line)] == []


def test_every_flag_exists(sentences):
    named = {flag for text in sentences for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]+", text)}
    assert len(named) > 10
    assert named - all_flags(CLI) - OTHER_PROGRAMS_FLAGS == set()


def test_every_setting_exists(sentences):
    settings = {f"TUNERY_{name.upper()}" for name in Settings.model_fields}
    named = {name for text in sentences for name in re.findall(r"TUNERY_[A-Z_]+", text)}
    assert len(named) > 10
    assert named - settings - CLIENT_VARIABLES - {TOKEN_VARIABLE, URL_VARIABLE} == set()
