"""The merge workload, which folds an adapter into its base model's weights. Start with `workload.py`."""
