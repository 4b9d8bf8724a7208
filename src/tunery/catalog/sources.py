"""Fetches a base model's files from Hugging Face, S3 or a folder, so that workloads need no network or credentials."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from tunery.catalog import service as catalog
from tunery.core.blobs import content_hash
from tunery.core.settings import Settings
from tunery.schemas.base import InvalidInputError
from tunery.schemas.models import MODEL_SUFFIXES
from tunery.weights import hub_folder, is_model_file

_TOKEN_ADVICE = "Give the server a token that may read it: `hf auth login` as its user, or HF_TOKEN."


def is_hub_id(source: str) -> bool:
    return not source.startswith(("/", "s3://"))


@contextmanager
def fetch(
    settings: Settings, source: str, revision: str | None, param: str = "source", with_weights: bool = True
) -> Iterator[tuple[Path, str]]:
    """Yield a local folder with the model's files, and their revision: a commit, or else a hash of the files.

    Files from S3 or a folder are copied, and the copy is kept only if the block raises nothing. A local folder is
    copied so that saving a newer model over it cannot change what adapters were trained on. `param` names the
    request's field in errors. Without `with_weights`, the weights of a model on Hugging Face are left to `download`.
    """
    if is_hub_id(source):
        folder = download(source, revision, param, with_weights)
        yield folder, folder.name
        return
    copies = catalog.copies_folder(settings)
    copies.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="partial-", dir=copies) as scratch:
        folder = Path(scratch, "files")
        folder.mkdir()
        copy = _copy_from_s3 if source.startswith("s3://") else _copy_folder
        copy(source, folder, param)
        digest = _hash(folder)
        yield folder, catalog.COPY_PREFIX + digest
        if not (copies / digest).exists():
            folder.rename(copies / digest)


def download(repository: str, revision: str | None, param: str = "source", with_weights: bool = True) -> Path:
    """Download a model from Hugging Face and return its folder, or raise `InvalidInputError` to say why not."""
    suffixes = tuple(suffix for suffix in MODEL_SUFFIXES if with_weights or suffix != "safetensors")
    try:
        return hub_folder(repository, revision, suffixes)
    except HFValidationError:
        problem = "is not a Hugging Face id, an absolute path or an s3:// address."
    except GatedRepoError:
        problem = f"is gated. Accept its terms on Hugging Face. {_TOKEN_ADVICE}"
    except RepositoryNotFoundError:
        problem = f"does not exist on Hugging Face, or is private. {_TOKEN_ADVICE}"
    except RevisionNotFoundError:
        problem = f"has no revision {revision!r}."
    except OSError as error:
        problem = f"could not be downloaded: {error.__cause__ or error}"
    raise InvalidInputError(f"{param}: {repository} {problem}", param)


def _copy_folder(source: str, folder: Path, param: str) -> None:
    try:
        for path in Path(source).iterdir():
            if is_model_file(path.name) and path.is_file():
                shutil.copyfile(path, folder / path.name)
    except OSError as error:
        raise InvalidInputError(f"{param}: the server cannot copy {source}: {error.strerror}.", param) from None


def _copy_from_s3(source: str, folder: Path, param: str) -> None:
    """Copy a model's files from S3, with the server's own credentials and endpoint as boto3 finds them."""
    from botocore.exceptions import BotoCoreError, ClientError

    from tunery.core.s3_blobs import s3_client  # slow to import, and most servers never need it

    bucket, _, prefix = source.removeprefix("s3://").partition("/")
    prefix = f"{prefix.rstrip('/')}/" if prefix else ""
    try:
        s3 = s3_client()
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
            for item in page.get("Contents", []):
                name = item["Key"].removeprefix(prefix)
                if is_model_file(name):
                    s3.download_file(bucket, item["Key"], str(folder / name))
    except (BotoCoreError, ClientError) as error:
        raise InvalidInputError(f"{param}: the server cannot read {source}: {error}", param) from None


def _hash(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with path.open("rb") as file:
            digest.update(f"{path.name} {content_hash(file)}\n".encode())
    return digest.hexdigest()
