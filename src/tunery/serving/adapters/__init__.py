"""LoRA adapters: the small sets of weights that training produces, and that are served on top of a base model.

`service` lists and exports them, and `imports` takes in one that was trained elsewhere. `validation` checks an
adapter's files, which `configs` and `tensor_files` read, and `conversion` rewrites them as a plain LoRA.
"""
