"""Estimates of how long a job will take, and of what it will cost."""
