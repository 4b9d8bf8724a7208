"""Identifiers and secrets."""

import hashlib
import secrets


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_secret() -> str:
    return "tun-" + secrets.token_urlsafe(32)


def digest(text: str) -> str:
    """A fast hash is enough for secrets of 256 random bits."""
    return hashlib.sha256(text.encode()).hexdigest()
