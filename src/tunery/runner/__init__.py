"""The workloads that run to an end: admission, training and merging."""
