"""Encrypts the secrets that the server must be able to read back."""

import base64
import hashlib
import os
import tempfile
from contextlib import suppress

from cryptography.fernet import Fernet

from tunery.core.ids import new_secret
from tunery.core.settings import Settings


def cipher(settings: Settings) -> Fernet:
    """Return the cipher for TUNERY_SECRET_KEY or, if that is unset, for a key that is kept in the data folder."""
    secret = settings.secret_key.get_secret_value() if settings.secret_key else _generated_key(settings)
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(secret.encode()).digest()))


def _generated_key(settings: Settings) -> str:
    path = settings.data_dir / "secret-key"
    if not path.exists():
        # A hard link is created atomically, and cannot replace a key that another thread has just made.
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
            file.write(new_secret().encode())
            os.fsync(file.fileno())
            os.link(file.name, path)
    return path.read_text()
