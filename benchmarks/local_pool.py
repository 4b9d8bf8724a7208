"""Puts an adapter on a training pool in this process, so that a benchmark samples and learns as a job does."""

import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.replica import Replica
from tunery.learner.loss import recipe_losses
from tunery.runner.rollouts.sampler import TextModel
from tunery.runner.training.pool import JobAdapter
from tunery.schemas.pool_operations import Create
from tunery.training_pool.openmp import release_workers


@contextmanager
def job_adapter(model, settings, seed):
    """Yield a new adapter with these hyperparameters, alone on a pool of the model."""
    recipe_losses(model)
    with tempfile.TemporaryDirectory() as folder, closing(Replica(model, Path(folder))) as replica:
        release_workers()
        client = replica.connect("job")
        created = client.create(Create.for_job(settings, seed))
        yield JobAdapter(client, created, TextModel(model.entry, model.tokenizer, model.end_ids))
