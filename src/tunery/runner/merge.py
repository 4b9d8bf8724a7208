"""Merges an adapter into its base model, in the first precision that keeps what the adapter learned."""

import itertools
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tunery.datasets.rows import read_rows
from tunery.engine.attempt import Attempt
from tunery.engine.linear import read_matrices
from tunery.engine.model import LoadedModel, load_model
from tunery.runner.inputs import fetch_folder
from tunery.runner.merge_check import ANSWER_TOKENS, Yardstick, keeps_update
from tunery.schemas.attempts import Merge, MergeSpec, Result
from tunery.schemas.deployments import MergeCheck
from tunery.schemas.jobs import JobError
from tunery.schemas.messages import Message
from tunery.schemas.models import ADAPTER_FILES, Precision
from tunery.weights import is_model_file, model_folder

OWN_PROMPTS = 6
MAX_PROMPT_TOKENS = 1024
GENERAL_PROMPTS = (
    "Hello! What can you do?",
    "My order 4821 has not arrived. What should I do next?",
    "Write this as JSON: three boxes to Leeds on Friday.",
    "What is 17 times 6? Explain briefly.",
)

Matrices = Mapping[str, tuple[torch.Tensor, torch.Tensor]]


def merge(attempt: Attempt, spec: MergeSpec) -> Result:
    adapter = fetch_folder(attempt, "adapter", ADAPTER_FILES)
    losses = []
    for precision in spec.precisions:
        try:
            outcome = _try(attempt, spec, adapter, precision)
        except FloatingPointError:
            return Result(error=JobError(code="invalid_adapter", message="The adapter's output is not a number."))
        if isinstance(outcome, Merge):
            return Result(merge=outcome)
        losses.append(outcome)
    other = "Keep it" if "float32" in spec.precisions else "Deploy it in float32, or keep it"
    message = f"{' '.join(losses)} {other} on the shared pool."
    return Result(error=JobError(code="update_lost", message=message, param="precision"))


def _try(attempt: Attempt, spec: MergeSpec, adapter: Path, precision: Precision) -> Merge | str:
    """The merge, or what it would lose. Rounding cannot be undone, so each try loads the base model afresh."""
    model = load_model(spec.base_model.model_copy(update={"precision": "float32"}))
    network = model.network
    _round(network, spec.base_model.hardware.dtype)  # the base model as it was trained on, and as pools serve it
    layers = [name for name, module in network.named_modules() if type(module) is torch.nn.Linear]
    matrices = {
        name: (down.to(network.device), up.to(network.device))
        for name, (down, up) in read_matrices(adapter, layers).items()
    }
    with _unmerged(network, matrices):
        yardstick = Yardstick(model, _prompts(attempt, spec, model), attempt.progress)
    update = yardstick.distance()
    for name, (down, up) in matrices.items():
        network.get_submodule(name).weight.data.addmm_(up, down)
    _round(network, precision)
    rounded = yardstick.distance()
    network.to(getattr(torch, precision))
    if math.isinf(served := yardstick.distance()):  # activations can leave float16's range although the weights fit
        return f"The merged model overflows {precision}."
    # Where the shared pool has 16-bit arithmetic too, its noise is no loss. Beside a float32 pool it is.
    check = MergeCheck(update=update, error=served if spec.base_model.hardware.dtype == "float32" else rounded)
    if not keeps_update(check):
        return (
            f"The adapter moves log-probabilities by {update:.2g}, and rounding the merged weights to {precision} "
            f"moves them {check.error:.2g} away from the adapter's."
        )
    files = _save(network, spec, folder := Path("outputs"))
    for name in files:
        attempt.upload(f"0/{name}", folder / name)
        attempt.progress()
    return Merge(precision=precision, check=check, files=files, probes=yardstick.probes)


def _round(network: Any, precision: Precision) -> None:
    for weight in network.parameters():
        weight.data.copy_(weight.data.to(getattr(torch, precision)))


@contextmanager
def _unmerged(network: Any, matrices: Matrices) -> Iterator[None]:
    """The adapter as a pool applies it: beside the base weights."""
    with ExitStack() as hooks:
        for name, (down, up) in matrices.items():
            hooks.enter_context(
                network.get_submodule(name).register_forward_hook(
                    lambda _, inputs, outputs, down=down, up=up: outputs + inputs[0] @ down.T @ up.T
                )
            )
        yield


def _prompts(attempt: Attempt, spec: MergeSpec, model: LoadedModel) -> list[list[int]]:
    """An update shows most on the prompts that it was trained on, so those go first if they are still stored."""
    render = partial(model.tokenizer.render, enable_thinking=spec.thinking)
    prompts = [render([Message(role="user", content=text)]) for text in GENERAL_PROMPTS]
    if spec.prompts:
        rows = read_rows(attempt.download("prompts", Path("prompts")), "training_file", spec.prompts)
        prompts = [
            render(row.conversation.opening, tools=row.conversation.offered)
            if spec.prompts.supervised
            else render(row.messages)
            for row in itertools.islice(rows, OWN_PROMPTS)
        ] + prompts[:2]
    room = max(1, min(MAX_PROMPT_TOKENS, model.entry.context_length - ANSWER_TOKENS))
    return [prompt[-room:] for prompt in prompts]


def _save(network: Any, spec: MergeSpec, folder: Path) -> list[str]:
    """The tokenizer, template and end tokens are the base model's own files, since saving them anew can change them."""
    network.save_pretrained(folder, max_shard_size="2GB")
    (folder / "generation_config.json").unlink(missing_ok=True)
    for path in model_folder(spec.base_model).iterdir():
        if is_model_file(path.name) and "safetensors" not in path.name and path.name != "config.json":
            shutil.copyfile(path, folder / path.name)
    if template := spec.base_model.chat_template:
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    return sorted(path.name for path in folder.iterdir())
