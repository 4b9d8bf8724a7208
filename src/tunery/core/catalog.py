"""The operator's catalog of base models. Tenants can use nothing else."""

from pathlib import Path
from typing import Literal

from sqlmodel import Session

from tunery.core.database import upsert
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.tables import BaseModelRow
from tunery.schemas.models import CatalogEntry, Prices


def _shipped(
    name: str, revision: str, hardware: Literal["cpu", "gpu"], dollars_in: float, dollars_out: float
) -> CatalogEntry:
    """Token prices are for a million."""
    context, learning_rate, dollars_an_hour = (8192, 2e-4, 0.36) if hardware == "cpu" else (32_768, 2e-5, 3.6)
    prices = Prices(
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


SHIPPED = [
    _shipped("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac", "cpu", 0.05, 0.2),
    _shipped("HuggingFaceTB/SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951", "cpu", 0.08, 0.3),
    _shipped("Qwen/Qwen3-0.6B", "c1899de289a04d12100db370d81485cdf75e47ca", "gpu", 0.08, 0.3),
    _shipped("Qwen/Qwen3-1.7B", "70d244cc86ccca08cf5af4e1e306ecf908b1ad5e", "gpu", 0.1, 0.4),
    _shipped("Qwen/Qwen3-4B", "1cfa9a7208912126459214e8b04321603b3df60c", "gpu", 0.15, 0.6),
    _shipped("Qwen/Qwen3-8B", "b968826d9c46dd6066d109eabc6255188de91218", "gpu", 0.2, 0.8),
]


def seed(platform: Platform) -> None:
    """Add the shipped models that are missing. One that is there keeps its revision and its prices."""
    with platform.db.write() as session:
        for entry in SHIPPED:
            row = BaseModelRow(id=entry.id, entry=entry.model_dump())
            session.exec(upsert(BaseModelRow).values(row.model_dump()).on_conflict_do_nothing())


def add(platform: Platform, entry: CatalogEntry) -> CatalogEntry:
    """Entries never change, because adapters depend on their weights. Adding the same one again is harmless."""
    if Path(entry.source).is_absolute():
        if not Path(entry.source, "config.json").is_file():
            raise ApiError(400, f"source: the server finds no config.json in {entry.source}", "source")
    elif not entry.revision:
        raise ApiError(400, "revision: give the commit, so that the weights cannot change under adapters", "revision")
    with platform.db.write() as session:
        if not session.get(BaseModelRow, entry.id):
            session.add(BaseModelRow(id=entry.id, entry=entry.model_dump()))
        elif get(session, entry.id) != entry:
            raise ApiError(409, f"The catalog has a different entry for {entry.id}. Choose another id.", "id")
    return entry


def get(session: Session, base_model_id: str) -> CatalogEntry:
    return CatalogEntry.model_validate(session.get_one(BaseModelRow, base_model_id).entry)


def require_runnable(platform: Platform, entry: CatalogEntry) -> None:
    if refusal := platform.compute.refusal(entry.hardware):
        raise ApiError(400, f"{entry.id} cannot run: {refusal}. Choose another model.", "model", "model_unavailable")
