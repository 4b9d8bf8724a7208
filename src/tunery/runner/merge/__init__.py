"""The merge workload, which folds an adapter into its base model's weights. Start with `workload.py`.

An adapter that is not merged is served by the shared pool: engines that hold one base model and many adapters.
"""
