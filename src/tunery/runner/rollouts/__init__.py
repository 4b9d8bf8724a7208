"""Samples rollouts from the model being trained, and has them graded. Start with `grading.py`.

`sampler.py` has the job's training pool answer prompts. `episodes.py` calls it once for each turn of a conversation
with tools. Each group goes to `grader_workers.py` as soon as it is whole.
"""
