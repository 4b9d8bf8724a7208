"""The workloads that run to an end: admission, training, merging and evaluation."""
