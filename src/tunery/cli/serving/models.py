"""`tunery models`: the models that a tenant can call, and the operator's catalog of base models."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer

from tunery.cli import money
from tunery.cli.operator import operator
from tunery.cli.options import command_group, read_text
from tunery.cli.output import DELETED, AsJson, Columns, say, show_list, show_one
from tunery.schemas.catalog import ListedEntry
from tunery.schemas.models import Model, Precision, Prices
from tunery.sdk.client import Tunery

app = command_group("List and manage base models and your own models.")


def _price_cell(meter: str) -> Callable[[Model], str | None]:
    return lambda model: money.price(model.prices, meter)


_MODEL: Columns[Model] = {
    "Model": lambda model: model.id,
    "Context": lambda model: model.context_length,
    "Hardware": lambda model: model.hardware_profile,
    "Tools": lambda model: "yes" if model.tools else "no",
    **{money.PRICES[meter][0]: _price_cell(meter) for meter in Prices.model_fields},
    "Max rank": lambda model: model.max_lora_rank,
    "Serve": lambda model: "no" if model.cannot_serve else model.quantisation or "yes",
    "Train": lambda model: "no" if model.cannot_train else "yes",
}
_ENTRY: Columns[ListedEntry] = {
    "Model": lambda entry: entry.id,
    "Status": lambda entry: entry.status,
    "For": lambda entry: entry.tenant_id or "all tenants",
    "Revision": lambda entry: (entry.revision or "").removeprefix("sha256:")[:12] or None,
    "Source": lambda entry: entry.source,
}
_ENTRY_DETAIL: Columns[ListedEntry] = {
    **_ENTRY,
    "Context": lambda entry: entry.context_length,
    "Hardware": lambda entry: f"{entry.hardware_profile}, {entry.hardware.dtype}",
    "Quantised": lambda entry: entry.quantisation and entry.quantisation.method,
    "Serving weights": lambda entry: (
        entry.serving_weights and f"{entry.serving_weights.source} ({entry.serving_weights.quantisation.method})"
    ),
    "Template": lambda entry: "overridden" if entry.chat_template else "its own",
    "Tools": lambda entry: "yes" if entry.takes_tools else "refused: the template drops them or has another format",
    "Thinking": lambda entry: entry.thinking,
    "Prices": lambda entry: money.prices(entry.prices.model_dump()),
}


@app.command("list")
def list_models(as_json: AsJson = False) -> None:
    """List your models and the base models, with their prices and whether they can be served and trained here."""
    models = Tunery().models.list()
    show_list(models, _MODEL, as_json, "The catalog is empty.")
    if (reasons := _refusals(models)) and not as_json:
        say("\n" + "\n".join(reasons))


def _refusals(models: Iterable[Model]) -> list[str]:
    """Return why models cannot be served or trained. Reasons that differ only in the base model share a line."""
    alike: dict[str, dict[str, str]] = {}
    for model in models:
        for reason in filter(None, (model.cannot_serve, model.cannot_train)):
            alike.setdefault(reason.replace(model.base_model, "", 1), {})[model.base_model] = reason
    return [
        f"{first} The same goes for {len(others)} more." if others else first
        for first, *others in (reasons.values() for reasons in alike.values())
    ]


@app.command("delete")
def delete_model(model: str, as_json: AsJson = False) -> None:
    """Delete a fine-tuned model or a checkpoint."""
    show_one(Tunery().models.delete(model), DELETED, as_json)


@app.command()
def add(
    source: Annotated[
        str, typer.Argument(help="Give a Hugging Face id, a folder on the server, or s3://bucket/prefix.")
    ],
    name: Annotated[
        str | None, typer.Option("--id", help="Name the model. A model from Hugging Face keeps its id by default.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Fetch this branch, tag or commit from Hugging Face.")] = None,
    tenant: Annotated[str | None, typer.Option(help="Make the model private to this tenant.")] = None,
    hardware: Annotated[Literal["cpu", "gpu"] | None, typer.Option(show_default="cpu")] = None,
    precision: Annotated[Precision | None, typer.Option(show_default="the hardware's")] = None,
    context_length: int | None = None,
    learning_rate: Annotated[float | None, typer.Option(help="Set the default learning rate for jobs.")] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="Use this Jinja file as the model's chat template.")
    ] = None,
    input_price: money.PerMillion = None,
    output_price: money.PerMillion = None,
    training_price: money.Hourly = None,
    dedicated_price: money.Hourly = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace the base model that already has this id.")
    ] = False,
    as_json: AsJson = False,
    placement: Annotated[
        str | None, typer.Option(help="On a cluster, run the model on this placement of the Helm chart.")
    ] = None,
    skip_trial: Annotated[
        bool, typer.Option("--skip-trial", help="Do not first train and serve a small random copy of the model.")
    ] = False,
    serving_weights: Annotated[
        str | None,
        typer.Option(
            help="Have vLLM serve this quantised copy, given like SOURCE. `none` drops the model's present one."
        ),
    ] = None,
    serving_revision: Annotated[str | None, typer.Option(help="Like --revision, for --serving-weights.")] = None,
) -> None:
    """For operators: try a base model, fetch its files and add it to the catalog."""
    template = read_text(chat_template) if chat_template else None
    source = _absolute(source)
    trial = "" if skip_trial else ", and trying whether a small random copy of it trains and serves"
    say(f"Fetching {source}{trial}. A large model takes a while.", stderr=True)
    entry = operator().models.add(
        source,
        id=name,
        revision=revision,
        serving_weights=serving_weights and _absolute(serving_weights),
        serving_revision=serving_revision,
        tenant=tenant or os.environ.get("TUNERY_TENANT"),  # Under `tunery --tenant`, the model stays private.
        hardware_profile=hardware,
        precision=precision,
        placement=placement,
        context_length=context_length,
        learning_rate=learning_rate,
        chat_template=template,
        prices=money.rates(input_price, output_price, training_price, dedicated_price),
        replace=replace,
        skip_trial=skip_trial,
    )
    show_one(entry, _ENTRY_DETAIL, as_json)
    for warning in entry.warnings:
        say(warning, "yellow", stderr=True)


def _absolute(source: str) -> str:
    """Return a folder's absolute path, which the server needs. Any other source stays as it is."""
    is_folder = source.startswith(".") or Path(source, "config.json").exists()
    return str(Path(source).resolve()) if is_folder else source


@app.command()
def retire(model: str, as_json: AsJson = False) -> None:
    """For operators: stop offering a base model. Its adapters, deployments and aliases go on answering."""
    show_one(operator().models.retire(model), _ENTRY, as_json)


@app.command()
def catalog(as_json: AsJson = False) -> None:
    """For operators: list every base model, including private, replaced and retired ones."""
    show_list(operator().models.catalog(), _ENTRY, as_json, "The catalog is empty.")
