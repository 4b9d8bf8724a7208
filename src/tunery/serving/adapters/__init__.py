"""LoRA adapters: the small sets of weights that training produces, and that are served on top of a base model.

`service` lists and exports them, and `imports` takes in one that was trained elsewhere. `tunery.adapter_files`
checks its files, and `conversion` rewrites them as a plain LoRA.
"""
