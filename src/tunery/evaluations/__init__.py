"""Evaluations, which compare models on the rows of a file, and promotions, which move an alias to the winner.

Start at `service`. `reconciler` runs each evaluation as a workload (a process or pod), and `comparisons` turns the
scores into results. Promotions have a folder of their own.
"""
