"""The blob store in S3, or in any store that speaks its protocol. boto3 finds the credentials and the endpoint."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any, cast

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tunery.core.errors import OutageError

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

PART_BYTES = 16 * 1024 * 1024
_TRANSFER = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES, max_concurrency=4)
# Other stores refuse the checksums that boto3 adds by default.
_CONFIG = Config(
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    connect_timeout=3,
    read_timeout=30,
    retries={"mode": "standard", "total_max_attempts": 2},
    max_pool_connections=64,
)


def s3_client() -> "S3Client":
    return boto3.Session().client("s3", config=_CONFIG)


class S3BlobStore:
    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/" if prefix.strip("/") else ""
        self._s3 = s3_client()

    def put(self, key: str, content: IO[bytes]) -> None:
        with _translated(key):
            self._s3.upload_fileobj(
                cast(IO[bytes], _Borrowed(content)), self._bucket, self._prefix + key, Config=_TRANSFER
            )

    def open(self, key: str) -> IO[bytes]:
        return cast(IO[bytes], _Reader(self._s3, self._bucket, self._prefix + key))

    def size(self, key: str) -> int:
        with _translated(key):
            return self._s3.head_object(Bucket=self._bucket, Key=self._prefix + key)["ContentLength"]

    def keys(self, prefix: str) -> list[str]:
        with _translated(prefix):
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + prefix
            )
            found = [item["Key"].removeprefix(self._prefix) for page in pages for item in page.get("Contents", [])]
        return sorted(key for key in found if not key.endswith("/"))

    def delete(self, key: str) -> None:
        """One at a time, since deleting in batches needs a checksum that stores disagree on."""
        with _translated(key):
            self._s3.delete_object(Bucket=self._bucket, Key=self._prefix + key)


@contextmanager
def _translated(key: str) -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError, Boto3Error) as error:
        if isinstance(error, ClientError) and error.response.get("Error", {}).get("Code") in ("404", "NoSuchKey"):
            raise FileNotFoundError(key) from None
        raise OutageError(f"The blob store failed: {error}") from None


class _Borrowed:
    """boto3 would close the file, and would read it from its start and not from where it stands."""

    def __init__(self, content: IO[bytes]) -> None:
        self.read = content.read


class _Reader(io.RawIOBase):
    """One stream for as long as it is read in order. A seek, or a stream that breaks, asks for a range."""

    def __init__(self, s3: "S3Client", bucket: str, key: str) -> None:
        self._s3 = s3
        self._object: dict[str, Any] = {"Bucket": bucket, "Key": key}
        self._position = self._stream_at = 0
        self._stream: Any = None
        with _translated(key):
            first = s3.get_object(**self._object)
        self._stream, self._size, self._etag = first["Body"], first["ContentLength"], first["ETag"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read(self, size: int = -1, /) -> bytes:
        """Like a file, it gives fewer bytes only at the end."""
        left = max(0, self._size - self._position)
        wanted, parts = left if size < 0 else min(size, left), []
        with _translated(self._object["Key"]):
            while wanted:
                try:
                    parts.append(self._next(wanted))
                except BotoCoreError:
                    self._stream_at = -1
                    parts.append(self._next(wanted))
                wanted -= len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        super().close()

    def _next(self, most: int) -> bytes:
        if self._stream_at != self._position:
            self._stream.close()
            self._stream = self._s3.get_object(**self._object, Range=f"bytes={self._position}-", IfMatch=self._etag)[
                "Body"
            ]
        if not (data := self._stream.read(most)):
            raise OutageError(f"The blob store cut {self._object['Key']} short.")
        self._position = self._stream_at = self._position + len(data)
        return bytes(data)
