"""The inside of the embedded engine, which does continuous batching of many LoRA adapters on one base model.

`tunery.engine.server` makes a `Generation` for each prompt of a request. Start at `scheduler.py`, which chooses the
generations for each step. `batch.py` runs the step's forward pass, with the layers in `attention.py` and
`recurrence.py`. `generation.py` samples from the logits, and `replies.py` formats the tokens for the client.
"""
