"""Sampling rollouts from the model being trained, and having them graded."""
