"""The learner, which updates a LoRA adapter's weights. `tunery.runner` decides what it learns from.

Start with `grpo.py` (reinforcement learning) or `supervised.py`. Both build on `lora_state.py`, which holds the adapter
and its optimiser. `recipes.py` and `loss.py` define the reinforcement losses.

The other modules make up the fast path: Tunery's own forward pass for Llama and Qwen3 (`fused.py`), which computes a
prompt once for all its answers (`trees.py`). Any other model runs through transformers.
"""
