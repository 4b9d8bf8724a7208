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
    secret = settings.secret_key.get_secret_value() if settings.secret_key else _generated(settings)
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(secret.encode()).digest()))


def _generated(settings: Settings) -> str:
    if not (path := settings.data_dir / "secret-key").exists():
        # A link appears whole, and cannot replace a key that another thread has just made.
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as file, suppress(FileExistsError):
            file.write(new_secret().encode())
            os.fsync(file.fileno())
            os.link(file.name, path)
    return path.read_text()
