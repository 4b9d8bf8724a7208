"""The gateway, which takes an inference request from its key to an engine and back, and bills it."""
