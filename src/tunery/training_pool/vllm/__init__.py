"""A training pool's vLLM: starting it on the samplers' GPUs, and sampling from it."""
