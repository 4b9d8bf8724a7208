"""The training workload: the loop, each method's steps, and checkpoints."""
