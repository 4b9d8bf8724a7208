"""The inside of the embedded engine: continuous batching of many adapters on one base model."""
