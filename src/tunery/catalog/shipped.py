"""The base models that every installation starts with, and the defaults of each hardware profile."""

from pathlib import Path
from typing import Literal

from tunery.catalog.shipped_sizes import DIMENSIONS as DIMENSIONS
from tunery.schemas.models import CatalogEntry, Prices, Quantisation


def standard_entry(
    name: str, revision: str | None, hardware: Literal["cpu", "gpu"], dollars_in: float = 0.1, dollars_out: float = 0.4
) -> CatalogEntry:
    """Return an entry with the hardware profile's defaults. The prices are for a million input or output tokens."""
    context, learning_rate, dollars_an_hour = (8192, 2e-4, 0.36) if hardware == "cpu" else (32_768, 2e-5, 3.6)
    prices = Prices(  # in millionths of a dollar for a million tokens or seconds
        input_tokens=round(dollars_in * 1e6),
        output_tokens=round(dollars_out * 1e6),
        training_seconds=round(dollars_an_hour / 3600 * 1e12),
    )
    return CatalogEntry(
        id=name,
        source=name,
        revision=revision,
        context_length=context,
        hardware_profile=hardware,
        learning_rate=learning_rate,
        prices=prices,
    )


def _qwen3(size: str, revision: str, dollars_in: float, dollars_out: float) -> CatalogEntry:
    entry = standard_entry(f"Qwen/Qwen3-{size}", revision, "gpu", dollars_in, dollars_out)
    return entry.model_copy(update={"tool_parser": "hermes", "thinking": "optional"})


def _unpinned(name: str, dollars_in: float, dollars_out: float, **fields: object) -> CatalogEntry:
    return standard_entry(name, None, "gpu", dollars_in, dollars_out).model_copy(update=fields)


def _with_tools(entry: CatalogEntry) -> CatalogEntry:
    """Return a variant of a SmolLM2 entry whose chat template supports tools.

    SmolLM2's own template drops tools, and no other shipped model runs on a CPU.
    """
    template = Path(__file__).with_name("smollm2_tools.jinja").read_text("utf-8")
    return entry.model_copy(update={"id": f"{entry.id}-tools", "chat_template": template, "tool_parser": "hermes"})


SHIPPED = [
    standard_entry("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac", "cpu", 0.05, 0.2),
    standard_entry("HuggingFaceTB/SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951", "cpu", 0.08, 0.3),
    _qwen3("0.6B", "c1899de289a04d12100db370d81485cdf75e47ca", 0.08, 0.3),
    _qwen3("1.7B", "70d244cc86ccca08cf5af4e1e306ecf908b1ad5e", 0.1, 0.4),
    _qwen3("4B", "1cfa9a7208912126459214e8b04321603b3df60c", 0.15, 0.6),
    _qwen3("8B", "b968826d9c46dd6066d109eabc6255188de91218", 0.2, 0.8),
]
SHIPPED += map(_with_tools, SHIPPED[:2])

_GPT_OSS_20B_WEIGHTS = Quantisation(method="mxfp4", weight_bytes=13_760_000_000)  # 4.25 bits for each expert's weight
# These entries have no commit. Their first download pins one, and reads their tools and thinking from their files.
UNPINNED = [
    _unpinned("Qwen/Qwen3-32B", 0.6, 2.4, thinking="optional"),
    _unpinned("Qwen/Qwen3-30B-A3B", 0.3, 1.2, thinking="optional"),
    _unpinned("Qwen/Qwen3.5-2B", 0.1, 0.4, thinking="optional"),
    _unpinned("Qwen/Qwen3.5-9B", 0.2, 0.8, thinking="optional"),
    _unpinned("meta-llama/Llama-3.2-3B-Instruct", 0.15, 0.6),
    _unpinned("meta-llama/Llama-3.1-8B-Instruct", 0.2, 0.8),
    _unpinned("google/gemma-4-E2B-it", 0.15, 0.6, thinking="optional"),
    _unpinned("google/gemma-4-E4B-it", 0.2, 0.8, thinking="optional"),
    _unpinned("mistralai/Ministral-3-3B-Instruct-2512-BF16", 0.15, 0.6),
    _unpinned("mistralai/Ministral-3-8B-Instruct-2512-BF16", 0.2, 0.8),
    # A longer context would change its position encoding: see `families/long_rope.py`.
    _unpinned("microsoft/Phi-4-mini-instruct", 0.15, 0.6, context_length=4096),
    _unpinned("microsoft/phi-4", 0.3, 1.2, context_length=16_384),
    _unpinned("HuggingFaceTB/SmolLM3-3B", 0.15, 0.6, thinking="optional"),
    _unpinned("openai/gpt-oss-20b", 0.3, 1.2, thinking="optional", quantisation=_GPT_OSS_20B_WEIGHTS),
]
SHIPPED += UNPINNED
UNPINNED_BY_SOURCE = {entry.source: entry for entry in UNPINNED}
# The commit that a first download takes, where one has been confirmed. The others take the latest.
CONFIRMED_COMMITS = {"HuggingFaceTB/SmolLM3-3B": "fcdab600285a1a9288ed2b08a38e2499bb9cca79"}


def is_unpinned(entry: CatalogEntry) -> bool:
    """Return whether this is a shipped entry that still waits for its first download."""
    return entry.revision is None and entry.id == entry.source and entry.source in UNPINNED_BY_SOURCE
