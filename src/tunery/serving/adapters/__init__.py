"""LoRA adapters: the small sets of weights that training produces, and that are served on top of a base model.

`service` lists and exports them, `imports` takes in one that was trained elsewhere, and `validation` checks its files.
"""
