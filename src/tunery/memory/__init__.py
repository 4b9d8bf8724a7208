"""Predicts how much memory training, serving and merging need, and picks sizes that fit a GPU (a "card") or a machine.

This is arithmetic only, with no torch. So the control plane can refuse a job before it starts, and the job's own
process can repeat the plan with the memory that it measures.

Start at `training.plan_training`, `shared_training.plan_shared` or `serving.plan_serving`. Each searches over the
formulas in `footprints.py`, which take a model's shape from `dimensions.py`.
Where a training pool has several GPUs, `layouts.py` divides them.

The embedded engine is Tunery's own inference server, which can run in place of vLLM. The fast path is Tunery's own
forward pass for training, which covers the families that declare `fast_path`.
"""
