"""Runs a model's trial from start to end, and decides its outcome."""

import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig

from tunery.engine.model import network_class
from tunery.families.architecture import Architecture
from tunery.runner.trial import shrinking
from tunery.runner.trial.steps import Rehearsal
from tunery.runner.trial.verdicts import FailedError, InconclusiveError, failing_as, summary
from tunery.runner.trial.vllm_check import require_vllm_support
from tunery.schemas.model_trials import ModelTrial, TrialReport
from tunery.schemas.models import Precision
from tunery.weights import WEIGHTS_INDEX, is_model_file


def try_model(trial: ModelTrial, work: Path) -> TrialReport:
    """Try the model, and write the copy and its checkpoints into the folder `work`."""
    try:
        return _try_model(trial, work)
    except FailedError as error:
        return TrialReport(outcome="failed", reason=summary(error))
    except InconclusiveError as error:
        return TrialReport(outcome="inconclusive", reason=summary(error))


def _try_model(trial: ModelTrial, work: Path) -> TrialReport:
    architecture = Architecture.read(trial.folder)
    if trial.precision == "float16" and architecture.family.overflows_float16:
        raise FailedError("overflows float16, and needs bfloat16 or float32")
    auto_class = network_class(architecture)
    config = _read_config(trial.folder, auto_class)
    warnings = []
    vllm_serves = False
    if trial.vllm_command:  # asked before the copy exists, so that the two never need memory at once
        try:
            require_vllm_support(trial.vllm_command, trial.folder)
            vllm_serves = not trial.embedded_serves
        except InconclusiveError as error:
            warnings.append(f"vLLM could not be asked whether it supports this architecture: {summary(error)}.")

    copy = work / "copy"
    _write_copy(trial, config, auto_class, copy)
    # Only float32 is exact enough to compare log-probabilities in. The model's own precision must at least run.
    precisions: list[Precision] = ["float32"]
    if trial.precision != "float32":
        try:
            shrinking.plain_logits(auto_class.from_pretrained(copy, dtype=getattr(torch, trial.precision)))
            precisions.append(trial.precision)
        except (RuntimeError, FloatingPointError):
            warnings.append(f"The trial ran only in float32, because a CPU cannot run the copy in {trial.precision}.")
    rehearsals = [Rehearsal(trial, copy, precision, work / precision) for precision in precisions]
    for rehearsal in rehearsals:
        rehearsal.train()
        rehearsal.check_checkpoint()
    try:
        for rehearsal in rehearsals:
            rehearsal.serve()
    except FailedError as error:
        if not vllm_serves:
            raise
        warnings.append(f"vLLM has this architecture, but no engine has served the copy, which {summary(error)}.")
    return TrialReport(outcome="passed", trained_layers=rehearsals[0].trained_layers, warnings=warnings)


def _write_copy(trial: ModelTrial, config: Any, auto_class: Any, copy: Path) -> None:
    """Write the shrunken model, with the real one's tokenizer and generation settings."""
    try:
        network = shrinking.shrunken_network(config, auto_class, trial.context_length)
    except shrinking.CannotShrinkError as error:
        with failing_as("cannot be built by transformers"), torch.device("meta"):
            auto_class.from_config(config)
        raise InconclusiveError(f"no small copy of this architecture could be made: {error}") from None
    network.save_pretrained(copy)
    for path in trial.folder.iterdir():
        describes_weights = path.suffix == ".safetensors" or path.name in ("config.json", WEIGHTS_INDEX)
        if is_model_file(path.name) and not describes_weights:
            shutil.copyfile(path, copy / path.name)


def _read_config(folder: Path, auto_class: Any) -> Any:
    """Return the model's configuration without its quantisation, or raise if this is not a model that writes text."""
    with failing_as("has a config.json that transformers cannot read"):
        fields, _ = PreTrainedConfig.get_config_dict(folder)
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        if fields.get("auto_map"):
            raise FailedError("needs the Python code that comes with it, and Tunery never runs a model's own code")
        raise FailedError(f"is of a type that transformers {transformers.__version__} does not have")
    with failing_as("has a config.json that transformers cannot read"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise FailedError("is an encoder-decoder model, and Tunery trains only decoders")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise FailedError("is an encoder, and Tunery trains only decoders")
    if type(config) not in auto_class._model_mapping:
        raise FailedError(f"is not a model that writes text, as transformers' {auto_class.__name__} loads them")
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config
