"""A job's checkpoints, and the models that they become.

Start with `service`, which records checkpoints and chooses which to keep. `model_deletion` deletes a model on request.

Forking a job from a checkpoint is in `tunery.trainer_jobs.review.forks`.
"""
