"""The learner, which updates a LoRA adapter's weights. `tunery.runner` decides what it learns from.

`steps/` turns a step of training into a few operations on an adapter. `lora_state.py` carries those out, in a training
pool. `loss.py` and `token_losses.py` define the losses, and `decoding/` samples from an adapter. `scoring.py`
runs an operation's passes, which `rounds.py` balances and `distributed/` spreads over several GPUs.

The other modules compute logprobs (`likelihood.py`). Sequences are laid out so that a prompt is computed once for all
its answers (`trees.py`), and the output head keeps no logits (`head.py`). The layers between run on one of two paths,
which `paths.py` chooses: the fast path is Tunery's own forward pass for models like Llama (`fast/`), and the general
path runs transformers' layers (`general/`). `products.py` chooses how the CPU multiplies by the frozen weights.
"""
