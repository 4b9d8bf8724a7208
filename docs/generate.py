"""Generates settings.md, cli.md and the tables that end memory.md, gpus.md and families.md. `make generate` runs it."""

import json
import typing
from functools import partial
from pathlib import Path

import typer

from tests.families.cases import CASES
from tests.support.families import ROWS
from tunery.catalog.shipped import DIMENSIONS, SHIPPED
from tunery.cli.main import app
from tunery.core.settings import Settings
from tunery.families.architecture import Architecture
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.demand import TrainingDemand
from tunery.memory.serving import ADAPTERS_IN_A_BATCH, check_merge, plan_vllm
from tunery.memory.shared_training import SharedDemand, plan_shared, suits
from tunery.memory.training import plan_training
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import FULL_BITS, MAX_RANK
from tunery.schemas.pool_layouts import PoolGpus

NOTICE = "`make generate` writes this page from the code."
MEMORY_HEADING = "## Models and cards"
USUAL_TOKENS = 1024
LAYOUTS_HEADING = "## Models and layouts"
# Each row of that table: a model, a card's gigabytes, the nodes, and the GPUs of each.
LAYOUTS = [
    ("Qwen/Qwen3-8B", 24, 1, 4),
    ("Qwen/Qwen3-8B", 80, 1, 2),
    ("Qwen/Qwen3-30B-A3B", 80, 1, 8),
    ("Qwen/Qwen3-32B", 48, 1, 8),
    ("Qwen/Qwen3-32B", 80, 1, 8),
    ("Qwen/Qwen3-32B", 80, 2, 8),
]
FAMILIES_HEADING = "## What has been tested"
FAMILIES_OPENING = """\
`tests/families/test_proof.py` takes each kind of checkpoint below through the product: adding it, a supervised job that
teaches a tool call, a GRPO step on episodes, serving, calling the tool whole and streamed, merging and downloading.
The served and the merged log-probabilities must equal those of transformers and PEFT, within 0.002 in float32 and 0.25
in bfloat16, and differ from the base model's. In bfloat16 one token of a mixture's reply may be further off, since
rounding can send it to another expert. In the vLLM column, vLLM also samples the job's episodes.
`make generate` writes the table from that test's list.

**Each model has tiny random weights in the real one's layout, and ran on a CPU. None has run on a GPU.** Of real
weights, only SmolLM2's are in the tests. The real SmolLM3-3B has also been added, called a tool and trained a step, on
the embedded engine in bfloat16.
"""

SETTINGS_OPENING = f"""\
# Settings

This page lists the environment variables with which an [operator](glossary.md#operator) configures the server.
The server reads them when it starts. For example, to let training hold four machines at once:

```sh
export TUNERY_MAX_RUNNING_JOBS=4
tunery serve
```

On a [cluster](cluster.md), the chart sets some of them, and takes the others under `settings` or in its Secret.
{NOTICE}
"""

COMMANDS_OPENING = f"""\
# Commands

This page lists every command of `tunery`, with its options. Most commands call a server, with the key in
`TUNERY_API_KEY`. Set `TUNERY_BASE_URL` too if the server is not at `http://127.0.0.1:8000`.

```sh
tunery models list
tunery jobs list --json
tunery jobs create --help
```

Below, square brackets mark what is optional, and round brackets hold a default.
[API, SDK and CLI](clients.md#cli) lists the exit codes. {NOTICE}

These options go before the command's name:
"""


def settings_page():
    rows = []
    for name, field in Settings.model_fields.items():
        default = "" if field.default is None else f"`{json.dumps(field.default, default=str).strip(chr(34))}`"
        choices = typing.get_args(field.annotation) if typing.get_origin(field.annotation) is typing.Literal else ()
        listed = f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else ""
        rows.append(f"| `TUNERY_{name.upper()}` | {default} | {field.description}{listed} |")
    return [SETTINGS_OPENING, "| Variable | Default | Meaning |", "|---|---|---|", *rows]


def commands_page():
    root = typer.main.get_command(app)
    groups = {name: group for name, group in root.commands.items() if hasattr(group, "commands")}
    lines = [COMMANDS_OPENING, *_options(root)]
    for name, command in root.commands.items():
        if name not in groups:
            lines += _command(f"tunery {name}", command)
    for name, group in groups.items():
        lines += ["", f"## {name}", "", group.help]
        for inner, command in group.commands.items():
            lines += _command(f"tunery {name} {inner}", command)
    return lines


def _command(path, command):
    """Return a command's lines. An option with no help text appears only in the usage line."""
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


def memory_page():
    """Return memory.md with its last section regenerated. The sections above it are kept as they are."""
    lines = [
        *_up_to(MEMORY_HEADING, "memory.md"),
        "`make generate` computes this table from the plans, for bfloat16, one GPU and vLLM. Lengths are in tokens,",
        f'and "No" means that it does not fit. Training is at rank 16, and a merge is at rank {MAX_RANK}.',
        f'"The usual job" has prompts of {USUAL_TOKENS:,} tokens, and answers of the same length.',
        "The columns for 8 and 4 bits give the longest sequence with that [`base_bits`](quantisation.md).",
        "The columns on training are for a job with a replica to itself, except for the two on shared replicas.",
        "A card's GB are 10^9 bytes, so 24 GB is 22.4 GiB.",
        "",
        "| Model | Card | Longest sequence in training | In 8 bits | In 4 bits | The usual job samples with "
        "| Shared training replica's context | The usual job shares one "
        "| Shared pool's context | Adapters in a batch | Merges | Deployment's context |",
        "|---" * 12 + "|",
    ]
    for entry in (entry for entry in SHIPPED if entry.hardware_profile == "gpu"):
        for gigabytes in (16, 24, 40, 48, 80):
            cells = _fits(entry, DIMENSIONS[entry.source], Capacity(gigabytes * 10**9))
            lines.append(f"| {entry.id.partition('/')[2]} | {gigabytes} GB | {' | '.join(cells)} |")
    return lines


def _fits(entry, model, card):
    def training(bits=FULL_BITS, **sizes):
        settings = Hyperparameters(max_completion_tokens=USUAL_TOKENS, base_bits=bits)
        return plan_training(TrainingDemand(entry, model, settings, **sizes), card, with_vllm=True)

    shared = _shared_demand(entry, model)
    usual = TrainingDemand(
        entry, model, Hyperparameters(max_completion_tokens=USUAL_TOKENS), "reinforcement", USUAL_TOKENS
    )

    def longest(bits):
        return f"{training(bits, method='reinforcement', open_ended=True).context_length:,}"

    def cell(work_out):
        try:
            return work_out()
        except DoesNotFitError:
            return "No"

    cells = [
        *(partial(longest, bits) for bits in (FULL_BITS, 8, 4)),
        lambda: "vLLM" if training(method="reinforcement", longest_prompt=USUAL_TOKENS).vllm else "Its own sampler",
        lambda: f"{plan_shared(shared, card).context_length:,}",
        lambda: "Yes" if suits(shared, usual, card) else "No",
        lambda: f"{plan_vllm(entry, model, card, ADAPTERS_IN_A_BATCH).context_length:,}",
        lambda: str(plan_vllm(entry, model, card, ADAPTERS_IN_A_BATCH).adapter_slots),
        lambda: check_merge(entry, model, card, MAX_RANK) or "Yes",
        lambda: f"{plan_vllm(entry, model, card, 0).context_length:,}",
    ]
    return map(cell, cells)


def gpus_page():
    """Return gpus.md with its last section regenerated."""
    lines = [
        *_up_to(LAYOUTS_HEADING, "gpus.md"),
        "`make generate` computes this table from the plans, for bfloat16 and vLLM. None has been measured on a GPU.",
        f"The usual job has prompts and answers of {USUAL_TOKENS:,} tokens. Each job is alone, at rank 16.",
        "",
        "| Model | GPUs | For | Learner's ranks | Sharded over | Samplers | GPUs of each | Longest sequence |",
        "|---" * 8 + "|",
    ]
    entries = {entry.id: entry for entry in SHIPPED}
    settings = Hyperparameters(max_completion_tokens=USUAL_TOKENS)
    for name, gigabytes, nodes, per_node in LAYOUTS:
        cards = Capacity(gigabytes * 10**9, pool=PoolGpus(nodes=nodes, per_node=per_node))
        job = partial(TrainingDemand, entries[name], DIMENSIONS[name], settings, "reinforcement", USUAL_TOKENS)
        plans = {
            "The usual job": plan_training(job(), cards, with_vllm=True),
            "Episodes": plan_training(job(open_ended=True), cards, with_vllm=True),
            "A shared replica": plan_shared(_shared_demand(entries[name], DIMENSIONS[name]), cards),
        }
        gpus = f"{nodes * per_node} of {gigabytes} GB" + f", on {nodes} nodes" * (nodes > 1)
        for use, plan in plans.items():
            layout = plan.layout
            longest = min(plan.context_length, plan.vllm.context_length)
            cells = [name.partition("/")[2], gpus, use, layout.learner_ranks]
            cells += [layout.ranks_per_copy if layout.is_sharded else "No"]
            cells += [layout.sampler_replicas, layout.tensor_parallel, f"{longest:,}"]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return lines


def _shared_demand(entry, model):
    jobs = Settings.model_fields["max_jobs_per_replica"].default
    return SharedDemand(entry, model, FULL_BITS, MAX_RANK, jobs, with_vllm=True)


def families_page():
    """Return families.md with its last section regenerated."""
    lines = [
        *_up_to(FAMILIES_HEADING, "families.md"),
        FAMILIES_OPENING,
        "| Family | In the form of | Vision tower | Fast path | Embedded engine | vLLM's CPU build |",
        "|---|---|---|---|---|---|",
    ]
    precisions = {(case.row, case.engine): case.precision for case in CASES}
    for name, row in ROWS.items():
        family = Architecture.of(row.wrapper or row.text).family
        cells = [family.name, row.like, *("Yes" if fact else "No" for fact in (row.wrapper, family.fast_path))]
        cells += [precisions.get((name, engine), "Not run") for engine in ("embedded", "vllm")]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _up_to(heading, page):
    """Return a page's lines up to and with this heading."""
    return [*Path(__file__).with_name(page).read_text().partition(heading)[0].splitlines(), heading, ""]


def pages():
    made = {"settings.md": settings_page(), "cli.md": commands_page(), "memory.md": memory_page()}
    made |= {"gpus.md": gpus_page(), "families.md": families_page()}
    return {Path(__file__).with_name(name): "\n".join(lines) + "\n" for name, lines in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
