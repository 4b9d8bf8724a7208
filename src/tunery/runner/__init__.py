"""The workloads of a job: admission and training."""
