"""Generates random ids and secrets, and hashes text."""

import hashlib
import secrets


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_secret() -> str:
    return "tun-" + secrets.token_urlsafe(32)


def digest(text: str) -> str:
    """Return the SHA-256 of `text` in hex. A fast hash is safe for our secrets, which have 256 random bits."""
    return hashlib.sha256(text.encode()).hexdigest()
