"""A job's checkpoints, and the models that they become."""
