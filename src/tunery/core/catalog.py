"""The operator's catalog of base models. Tenants can use nothing else."""

from pathlib import Path

from sqlmodel import Session

from tunery.core.database import upsert
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.tables import BaseModelRow
from tunery.schemas.models import CatalogEntry, Prices

# id, commit, context, hardware, learning rate, dollars for a million input and output tokens and a training hour
_SHIPPED = [
    (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "12fd25f77366fa6b3b4b768ec3050bf629380bac",
        8192,
        "cpu",
        2e-4,
        0.05,
        0.2,
        0.36,
    ),
    (
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "a10cc1512eabd3dde888204e902eca88bddb4951",
        8192,
        "cpu",
        2e-4,
        0.08,
        0.3,
        0.36,
    ),
    ("Qwen/Qwen3-0.6B", "c1899de289a04d12100db370d81485cdf75e47ca", 32768, "gpu", 2e-5, 0.08, 0.3, 3.6),
    ("Qwen/Qwen3-1.7B", "70d244cc86ccca08cf5af4e1e306ecf908b1ad5e", 32768, "gpu", 2e-5, 0.1, 0.4, 3.6),
    ("Qwen/Qwen3-4B", "1cfa9a7208912126459214e8b04321603b3df60c", 32768, "gpu", 2e-5, 0.15, 0.6, 3.6),
    ("Qwen/Qwen3-8B", "b968826d9c46dd6066d109eabc6255188de91218", 32768, "gpu", 2e-5, 0.2, 0.8, 3.6),
]


def seed(platform: Platform) -> None:
    """Add the shipped models that are missing. One that is there keeps its revision and its prices."""
    with platform.db.write() as session:
        for name, revision, context, hardware, learning_rate, per_input, per_output, per_hour in _SHIPPED:
            prices = Prices(
                input_tokens=round(per_input * 1e6),
                output_tokens=round(per_output * 1e6),
                training_seconds=round(per_hour / 3600 * 1e12),
            )
            entry = CatalogEntry(
                id=name,
                source=name,
                revision=revision,
                context_length=context,
                hardware_profile=hardware,
                learning_rate=learning_rate,
                prices=prices,
            )
            row = BaseModelRow(id=name, entry=entry.model_dump())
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
