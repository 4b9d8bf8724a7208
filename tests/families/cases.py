"""Which kinds of checkpoint `test_proof.py` runs, on which engine and in which precision."""

from dataclasses import dataclass

from tests.support.families import ROWS


@dataclass(frozen=True)
class Case:
    row: str  # a key of `ROWS`
    engine: str
    precision: str


CASES = [Case(name, "embedded", "float32") for name in ROWS]
CASES += [Case(name, "vllm", row.vllm_precision) for name, row in ROWS.items()]
