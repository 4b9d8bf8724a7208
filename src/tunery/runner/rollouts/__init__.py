"""Samples rollouts from the model being trained, and has them graded. Start with `grading.py`.

A sampler answers prompts: `sampler.py` in the job's own process, or `vllm_sampler.py` from a vLLM beside it. The first
uses `fused_decoder.py` for every model that can share a prompt's KV cache, and `padded_decoder.py` for the few others.
`episodes.py` calls a sampler once for each turn of a conversation with tools.
"""
