"""The learner, which updates a LoRA adapter's weights. `tunery.runner` decides what it learns from.

Start with `grpo.py` (reinforcement learning) or `supervised.py`. Both build on `lora_state.py`, which holds the adapter
and its optimiser. `recipes.py` and `loss.py` define the reinforcement losses.

The other modules compute logprobs (`likelihood.py`). Sequences are laid out so that a prompt is computed once for all
its answers (`trees.py`), and the output head keeps no logits (`head.py`). The layers between run on one of two paths,
which `paths.py` chooses: the fast path is Tunery's own forward pass for models like Llama (`fused.py`), and the general
path runs transformers' layers (`general/`).
"""
