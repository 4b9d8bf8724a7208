"""The blob store in S3, or in any store that speaks S3's protocol. boto3 finds the credentials and the endpoint."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any, cast

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tunery.core.blobs import SeekableReader
from tunery.core.errors import OutageError

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

PART_BYTES = 16 * 1024 * 1024
_TRANSFER = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES, max_concurrency=4)
# Some S3-compatible stores refuse the checksums that boto3 adds by default.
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
    """A `BlobStore` at `s3://bucket/prefix`. It raises `OutageError` when S3 fails."""

    def __init__(self, url: str) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/" if prefix.strip("/") else ""
        self._s3 = s3_client()

    def put(self, key: str, content: IO[bytes]) -> None:
        with _mapping_errors(key):
            self._s3.upload_fileobj(
                cast(IO[bytes], _ReadOnly(content)), self._bucket, self._prefix + key, Config=_TRANSFER
            )

    def open(self, key: str) -> IO[bytes]:
        return cast(IO[bytes], _Reader(self._s3, self._bucket, self._prefix + key))

    def size(self, key: str) -> int:
        with _mapping_errors(key):
            return self._s3.head_object(Bucket=self._bucket, Key=self._prefix + key)["ContentLength"]

    def keys(self, prefix: str) -> list[str]:
        with _mapping_errors(prefix):
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._prefix + prefix
            )
            keys = [item["Key"].removeprefix(self._prefix) for page in pages for item in page.get("Contents", [])]
        return sorted(key for key in keys if not key.endswith("/"))

    def delete(self, key: str) -> None:
        """Delete one blob. There is no batch delete, because that needs a checksum on which stores disagree."""
        with _mapping_errors(key):
            self._s3.delete_object(Bucket=self._bucket, Key=self._prefix + key)

    def discard_unfinished(self, before: float) -> None:
        """Abort the multipart uploads of tenants' blobs. The rest of the bucket may belong to another program."""
        with _mapping_errors("tenants/"):
            pages = self._s3.get_paginator("list_multipart_uploads").paginate(
                Bucket=self._bucket, Prefix=f"{self._prefix}tenants/"
            )
            for upload in [upload for page in pages for upload in page.get("Uploads", [])]:
                names: dict[str, Any] = {"Bucket": self._bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                with suppress(self._s3.exceptions.NoSuchUpload):  # it has just been finished or aborted
                    times = [part["LastModified"] for part in self._s3.list_parts(**names).get("Parts", [])]
                    # Some stores, such as SeaweedFS, do not say when an upload began.
                    written_at = max(times, default=upload.get("Initiated"))
                    if written_at and written_at.timestamp() < before:
                        self._s3.abort_multipart_upload(**names)


@contextmanager
def _mapping_errors(key: str) -> Iterator[None]:
    """Turn boto3's errors into the `FileNotFoundError` and `OutageError` that callers handle."""
    try:
        yield
    except (BotoCoreError, ClientError, Boto3Error) as error:
        if isinstance(error, ClientError) and error.response.get("Error", {}).get("Code") in ("404", "NoSuchKey"):
            raise FileNotFoundError(key) from None
        raise OutageError(f"The blob store failed: {error}") from None


class _ReadOnly:
    """Exposes only a file's `read`. Otherwise boto3 would close the file, and ignore its current position."""

    def __init__(self, content: IO[bytes]) -> None:
        self.read = content.read


class _Reader(SeekableReader):
    """A seekable file over an S3 object. Sequential reads share one GET; a seek or a dropped connection starts another.

    Every later GET requires the first one's ETag, so a reader never mixes two versions of an object. The libraries
    are not as safe:

    - smart_open (10.1) resumes without checking the ETag, and so silently joins the halves of an object that was
      replaced meanwhile. It also sleeps for up to 31 seconds on a broken stream, and then raises a plain `OSError`.
    - boto3's `StreamingBody` can neither resume nor seek, and validating an adapter's weights needs to seek.
    - boto3's `download_fileobj` fetches the whole object before the caller can start to stream it to a client.
    """

    def __init__(self, s3: "S3Client", bucket: str, key: str) -> None:
        self._s3 = s3
        self._object: dict[str, Any] = {"Bucket": bucket, "Key": key}
        self._position = self._stream_position = 0
        self._stream: Any = None
        with _mapping_errors(key):
            response = s3.get_object(**self._object)
        self._stream = response["Body"]
        self._size = response["ContentLength"]
        self._etag = response["ETag"]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        """Read `size` bytes. As with a local file, fewer are returned only at the end of the object."""
        left = max(0, self._size - self._position)
        to_read = left if size < 0 else min(size, left)
        parts = []
        with _mapping_errors(self._object["Key"]):
            while to_read:
                try:
                    parts.append(self._read_some(to_read))
                except BotoCoreError:
                    self._stream_position = -1  # forces a new GET for the one retry
                    parts.append(self._read_some(to_read))
                to_read -= len(parts[-1])
        return b"".join(parts)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        super().close()

    def _read_some(self, max_bytes: int) -> bytes:
        if self._stream_position != self._position:
            self._stream.close()
            response = self._s3.get_object(**self._object, Range=f"bytes={self._position}-", IfMatch=self._etag)
            self._stream = response["Body"]
        data = self._stream.read(max_bytes)
        if not data:
            raise OutageError(f"The blob store cut {self._object['Key']} short.")
        self._position = self._stream_position = self._position + len(data)
        return bytes(data)
