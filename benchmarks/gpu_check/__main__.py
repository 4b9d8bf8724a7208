"""Runs the sampler, a learning step, the embedded engine and a merge beside plain transformers and PEFT.

    python -m benchmarks.gpu_check [--cpu] [--precision bfloat16] [--model Qwen/Qwen3-1.7B] [--families gemma4 ...]
                                   [--ranks 2] [--only-several] [--vllm COMMAND]

It trains two adapters at once on a training pool that has room for one, and compares each with itself alone.
It then runs the sampler and a learning step on small models of other families, which take other paths,
and on models in 4 and 8 bits.
With several cards, it checks each of the others, and runs a training pool's replica on all of them in each layout.
It exits with 1 if a value differs from the plain side's, or a peak is more than 15% above its prediction.
The speed targets are printed beside the figures, and decide nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

from tunery.engine.card import ALLOCATOR, GpuUnavailableError, capacity_of, find_card

os.environ.update(
    ALLOCATOR | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "KINETO_LOG_LEVEL": "6"} | os.environ
)
os.environ["GPU_CHECK_CARDS"] = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # for the processes that use them all
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]  # TRL takes one

# These imports read the environment variables above as they load.
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.families.shapes import SHAPES
from benchmarks.gpu_check import ours, plain, pool, several
from benchmarks.gpu_check.case import Case
from benchmarks.gpu_check.errors import MEMORY_TOLERANCE, TOLERANCE, gradient_error, rms
from benchmarks.gpu_check.peaks import peak_flops, release, timed
from tunery.catalog.shipped import DIMENSIONS
from tunery.memory.budget import Capacity, format_bytes
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import GIB
from tunery.schemas.models import FULL_BITS

TINY = Dimensions(3, 128, 384, heads=4, key_heads=2, head_size=32, vocabulary=2048, tied=True, model_type="qwen3")
# Models, by the least memory with which the plain side can run them.
MODELS = {20 * GIB: "Qwen/Qwen3-4B", 14 * GIB: "Qwen/Qwen3-1.7B", 0: "Qwen/Qwen3-0.6B"}
STEP_TARGET, FLOPS_TARGET = 3, 0.4
COMPARED_ROWS = 8
# Between them: partial rotation on the fast path, and on the general path windows, shared caches, large heads, a soft
# cap, linear attention, sinks and experts.
FAMILIES = ["phi4-mini", "gemma4", "qwen3.5", "gpt-oss"]
QUANTISED = ["qwen3", "qwen3-moe"]  # these are trained in 4 and in 8 bits
FAMILY_WIDTH = {"cuda": 1024, "cpu": 256}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="run a tiny shape on the CPU")
    parser.add_argument("--precision", choices=TOLERANCE)
    parser.add_argument("--model", choices=DIMENSIONS, help="whose shape to take; by default the largest that fits")
    parser.add_argument("--families", choices=SHAPES, nargs="*", help=f"by default {FAMILIES}, or with --cpu none")
    parser.add_argument("--quantised", choices=SHAPES, nargs="*", help=f"by default {QUANTISED}, or with --cpu none")
    parser.add_argument("--vllm", metavar="COMMAND", help="the samplers' vLLM, which also serves quantised models")
    parser.add_argument("--ranks", type=int, help="how many cards to use, by default all; with --cpu, processes")
    parser.add_argument("--only-several", action="store_true", help="check only what needs several cards")
    parser.add_argument("--small", action="store_true", help="check only a small model, on the first card")
    options = parser.parse_args()
    began = time.monotonic()
    transformers.logging.set_verbosity_error()
    try:
        card = None if options.cpu else find_card()
    except GpuUnavailableError as error:
        sys.exit(f"{error} To try the check without a GPU: make gpu-check ARGS=--cpu")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        name, case = choose_case(options, card, Path(folder))
        device = f"{card.name}, {format_bytes(card.total_bytes)}, driver {card.driver}" if card else "CPU"
        print(f"{device}; torch {torch.__version__}; transformers {transformers.__version__}")
        if options.small:
            sys.exit(bool(check_family("qwen3", small_case(case, Path(folder), "qwen3", case.precision))))
        print(f"Random weights shaped as {name}, in {case.precision}. {case.prompt_count} prompts of ", end="")
        print(f"{case.prompt_tokens} tokens, with {case.group_size} answers of {case.answer_tokens}.\n", flush=True)
        cards = (
            several.find_cards(os.environ["GPU_CHECK_CARDS"], options.ranks) if card else [""] * (options.ranks or 1)
        )
        case.write()
        failures = [] if options.only_several else check(case, card) + check_pool(case)
        release()
        failures += several.check(case, cards, options.vllm or (several.installed_vllm() if card else None))
    if not options.only_several:
        failures += check_other_models(options, card, case)
    print(f"\n{'FAILED: ' + ', '.join(failures) if failures else 'Passed'} in {time.monotonic() - began:.0f} s.")
    sys.exit(bool(failures))


def choose_case(options, card, folder):
    """Return the name of the main model's shape, and its case."""
    if not card:
        shape = DIMENSIONS.get(options.model, TINY)
        case = Case(folder, shape, "cpu", options.precision or "float32", Capacity(16 * GIB), 2, 96, 12)
        return options.model or "a tiny Qwen3", case
    name = options.model or next(name for least, name in MODELS.items() if card.free_bytes >= least)
    precision = options.precision or ("bfloat16" if card.generation >= 8 else "float16")
    prompts = 8 if card.free_bytes >= max(MODELS) else 2
    return name, Case(folder, DIMENSIONS[name], "cuda", precision, capacity_of(card, None), prompts, 512, 128)


def small_case(case, folder, family, precision, bits=FULL_BITS):
    sizes = (case.device, precision, case.capacity, 2, case.prompt_tokens, case.answer_tokens)
    return Case.of_family(folder, family, FAMILY_WIDTH[case.device], *sizes, base_bits=bits)


def check_other_models(options, card, case):
    """Check the other families and the quantised models, and return what failed."""
    failures = []
    families = (FAMILIES if card else []) if options.families is None else options.families
    quantised = (QUANTISED if card else []) if options.quantised is None else options.quantised
    precisions = dict.fromkeys(["float32", case.precision])  # only float32 allows a tight comparison
    runs = [*product(families, [FULL_BITS], precisions), *product(quantised, [4, 8], [case.precision])]
    for family, bits, precision in runs:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
            small = small_case(case, Path(folder), family, precision, bits)
            failures += check_family(family if bits == FULL_BITS else f"{family} in {bits} bits", small)
    if options.vllm:
        release()
        tests = [sys.executable, "-m", "pytest", "-s", "tests/serving/test_quantised.py"]
        if subprocess.run(tests, env=os.environ | {"GPU_CHECK_VLLM": options.vllm}).returncode:
            failures.append("quantised serving")
    return failures


def check(case, card):
    """Print the figures, and return what failed."""
    sampler, learner = ours.train(case)
    outcomes = {"Sampler": sampler, "Learner": learner, "Engine": ours.serve(case), "Merge": ours.merge_adapter(case)}
    release()
    errors, plain_seconds = compare(case, outcomes)
    failures = report(case, outcomes, errors, plain_seconds, TOLERANCE[case.precision])
    ratio = (plain_seconds["Sampler"] + plain_seconds["Learner"]) / (sampler.seconds + learner.seconds)
    peak, source = peak_flops(card, torch.empty(0, dtype=getattr(torch, case.precision), device=case.device))
    share = learning_flops(case) / learner.seconds / peak
    print(f"\nAn error may be {TOLERANCE[case.precision]:g} of the adapter's effect, or of the gradient.")
    print(f"A step is {ratio:.1f}x as fast as the plain one (GPU target: {STEP_TARGET}x).")
    print(f"The learner reaches {share:.0%} of {peak / 1e12:.3g} TFLOPs, by {source} (GPU target: {FLOPS_TARGET:.0%}).")
    return failures


def check_pool(case):
    """Print the figures of a training pool, and return what failed."""
    found = pool.train_two(case)
    error = max(map(gradient_error, found.shared_gradients, found.lone_gradients))
    print(f"\nOn a pool, two adapters' gradients are {error:.1e} from those that each gets alone.")
    print(f"They were moved out {found.moves} times, and came back {'whole' if found.are_whole else 'changed'}.")
    print(f"Their shares are {found.shares:.2f} s, of {found.seconds:.2f} s on the clock.")
    print(
        f"An adapter holds {format_bytes(found.held)} between operations, and counts as {format_bytes(found.counted)}."
    )
    problems = {
        "the pool's values": not (error <= TOLERANCE[case.precision] and found.moves and found.are_whole),
        "the pool's meter": not 0 < found.shares <= found.seconds,
        "the pool's memory": found.held > found.counted,
    }
    return [name for name, has_failed in problems.items() if has_failed]


def check_family(name, case):
    """Print the figures of the sampler and the learner on one family, and return what failed."""
    path = "fast" if case.footprints.model.fast_path else "general"
    print(f"\n{name}, {case.model.hidden} wide, in {case.precision}, on the {path} path")
    outcomes = dict(zip(["Sampler", "Learner"], ours.train(case.write()), strict=True))
    release()
    # Random experts and Gemma 4's sharp attention magnify rounding, in the plain code as much as in ours.
    groups = outcomes["Learner"].values
    rounded, exact = (plain.Plain(each).step(groups) for each in (case, replace(case, precision="float32")))
    rounding = gradient_error(rounded, exact)
    tolerance = max(TOLERANCE[case.precision], rounding)
    failures = report(case, outcomes, *compare(case, outcomes), tolerance)
    print(f"The plain gradient is {rounding:.1e} from its value in float32, and an error may be {tolerance:.2g}.")
    return [f"{failure} in {name}" for failure in failures]


def report(case, outcomes, errors, plain_seconds, tolerance):
    """Print a row for each part, and return what failed."""
    failures = []
    print(f"{'':8}{'Error':>8}{'Tokens/s':>10}{'Plain':>9}{'Ratio':>7}{'Peak':>10}{'Predicted':>11}")
    for part, outcome in outcomes.items():
        speeds = f"{outcome.seconds:8.1f} s{'':16}"
        if part in plain_seconds:
            tokens = case.answer_tokens * (len(outcome.values) if part == "Engine" else len(case.rows))
            speeds = f"{tokens / outcome.seconds:10,.0f}{tokens / plain_seconds[part]:9,.0f}"
            speeds += f"{plain_seconds[part] / outcome.seconds:6.1f}x"
        print(
            f"{part:8}{errors[part]:8.1e}{speeds}{format_bytes(outcome.peak):>10}{format_bytes(outcome.predicted):>11}"
        )
        if not errors[part] <= tolerance:
            failures.append(f"the {part.lower()}'s values")
        if outcome.peak > outcome.predicted * (1 + MEMORY_TOLERANCE):
            failures.append(f"the {part.lower()}'s memory")
    return failures


def compare(case, outcomes):
    """Return each part's error against the plain side, and the plain side's seconds for the same work."""
    other = plain.Plain(case)
    seconds = {}
    errors = {}
    sampled = outcomes["Sampler"].values[:: max(1, len(case.rows) // COMPARED_ROWS)]
    expected = plain.logprobs_of(other.policy, sampled)
    with other.policy.disable_adapter():
        effect = rms(plain.logprobs_of(other.policy, sampled) - expected)

    def error_in(samples):
        found = torch.tensor([[token.logprob for token in each.tokens] for each in samples])
        return rms(found - plain.logprobs_of(other.policy, samples)) / effect

    errors["Sampler"] = error_in(sampled)
    other.generate(case.rows, 2)  # to warm up, as our side did
    seconds["Sampler"] = timed(lambda: other.generate(case.rows, case.answer_tokens))[1]
    if engine := outcomes.get("Engine"):
        errors["Engine"] = error_in(engine.values[:COMPARED_ROWS])
        prompts = [each.prompt_ids for each in engine.values]
        seconds["Engine"] = timed(lambda: other.generate(prompts, case.answer_tokens))[1]
    other.step(outcomes["Learner"].values[:1])
    gradients, seconds["Learner"] = timed(lambda: other.step(outcomes["Learner"].values))
    errors["Learner"] = gradient_error(load_file(case.folder / "gradients.safetensors"), gradients)

    other = gradients = None
    release()
    if merge := outcomes.get("Merge"):
        errors["Merge"] = rms(plain.logprobs_of(plain.load(case, merge.values), sampled) - expected) / effect
    return errors, seconds


def learning_flops(case):
    """Count a step's arithmetic with each prompt read once, no gradient for the base weights and no recomputing."""
    model, prompt, answer = case.model, case.prompt_tokens, case.answer_tokens
    tokens = case.prompt_count * prompt + len(case.rows) * answer
    attended = case.prompt_count * prompt**2 / 2 + len(case.rows) * answer * (prompt + answer / 2)
    products = tokens * model.body_weights + len(case.rows) * answer * model.head_weights
    return 4 * products + 12 * attended * model.layers * model.query_width


if __name__ == "__main__":
    main()
