"""Writes the references of the settings and the commands, from the code that defines them."""

import json
import typing
from pathlib import Path

import typer

from tunery.cli.main import app
from tunery.core.settings import Settings

NOTICE = "`make generate` writes this page from the code."


def settings_page():
    rows = []
    for name, field in Settings.model_fields.items():
        default = "" if field.default is None else f"`{json.dumps(field.default, default=str).strip(chr(34))}`"
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        listed = f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else ""
        rows.append(f"| `TUNERY_{name.upper()}` | {default} | {field.description}{listed} |")
    head = ["# Settings", "", f"The server reads these variables at its start. {NOTICE}", ""]
    return [*head, "| Variable | Default | Meaning |", "|---|---|---|", *rows]


def commands_page():
    root = typer.main.get_command(app)
    groups = {name: group for name, group in root.commands.items() if hasattr(group, "commands")}
    lines = ["# Commands", "", f"{NOTICE} [Exit codes](clients.md#cli) are with the clients.", "", *_options(root)]
    for name, command in root.commands.items():
        if name not in groups:
            lines += _command(f"tunery {name}", command)
    for name, group in groups.items():
        lines += ["", f"## {name}", "", group.help]
        for inner, command in group.commands.items():
            lines += _command(f"tunery {name} {inner}", command)
    return lines


def _command(path, command):
    """What has no help of its own is shown in the line of usage alone."""
    usage = [path, *(_usage(each) for each in command.params if _is_argument(each) or not each.help)]
    usage += ["[--json]"] * any("--json" in each.opts and each.help for each in command.params)
    options = _options(command)
    return ["", f"`{' '.join(usage)}`: {' '.join(command.help.split())}", *[""] * bool(options), *options]


def _options(command):
    told = [each for each in command.params if each.help and "--json" not in each.opts]
    return [f"- `{_usage(each)}` {each.help}" for each in told]


def _usage(parameter):
    if _is_argument(parameter):
        text = parameter.name.upper()
    elif parameter.is_flag:
        text = "|".join([*parameter.opts, *parameter.secondary_opts])
    else:
        kind = parameter.metavar or "|".join(parameter.type_descriptor.choices or [parameter.name.upper()])
        text = f"{parameter.opts[0]} {kind}" + ("" if parameter.default is None else f" ({parameter.default})")
    return text if parameter.required else f"[{text}]"


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


def pages():
    made = {"settings.md": settings_page(), "cli.md": commands_page()}
    return {Path(__file__).with_name(name): "\n".join(lines) + "\n" for name, lines in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
