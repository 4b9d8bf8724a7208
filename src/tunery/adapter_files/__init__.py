"""Reads and checks a LoRA adapter's files, without torch. The server does so, and so does a model's trial.

Start at `validation.py`. `configs.py` and `tensor_files.py` each read one of the two files.
"""
