"""Keeps the check of an adapter's files importable from here. It is defined in `tunery.adapter_files`."""

from tunery.adapter_files.configs import AdapterConfig
from tunery.adapter_files.validation import check_adapter

__all__ = ["AdapterConfig", "check_adapter"]
