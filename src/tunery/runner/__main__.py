"""Runs one workload and reports its result: `python -m tunery.runner admit|train|merge|evaluate`."""

import os
import sys

from tunery.engine.attempt import Attempt
from tunery.engine.card import ALLOCATOR, GpuUnavailableError
from tunery.engine.faults import reporting
from tunery.graders.sandbox.process import SandboxUnavailableError
from tunery.memory.budget import DoesNotFitError
from tunery.runner.pool_client import PoolOutOfMemoryError
from tunery.runner.scoring import GraderFailedError
from tunery.schemas.attempts import EvaluationSpec, JobSpec, MergeSpec, Result
from tunery.schemas.base import InvalidInputError
from tunery.schemas.jobs import JobError


def run(kind: str, attempt: Attempt) -> Result:
    """Run the workload, and return its result.

    A fault that the workload expects becomes the result's error. `engine/faults.py` sorts any other.
    """
    # Each kind is imported late, so that heartbeats are already being sent during the seconds that torch takes to load.
    try:
        if kind == "merge":
            from tunery.runner.merge.workload import merge

            return merge(attempt, attempt.spec(MergeSpec))
        if kind == "evaluate":
            from tunery.runner.evaluation import evaluate

            evaluate(attempt, attempt.spec(EvaluationSpec))
            return Result()
        if kind == "admit":
            from tunery.runner.admission import admit

            return Result(admission=admit(attempt, attempt.spec(JobSpec)))
        attempt.unbilled = True  # until training begins, since the pool may not even have a machine yet
        spec = attempt.spec(JobSpec)
        if spec.tinker_layers:
            from tunery.runner.tinker.loop import relay

            return relay(attempt, spec, spec.tinker_layers)
        from tunery.runner.training.loop import train

        return train(attempt, spec)
    except DoesNotFitError as error:
        return Result(error=JobError(code="does_not_fit", message=error.message, param=error.param))
    except GpuUnavailableError as error:
        return Result(
            error=JobError(code="gpu_unavailable", message=f"The GPU cannot be used. For the operator: {error}")
        )
    except InvalidInputError as error:
        return Result(error=JobError(code="invalid_input", message=error.message, param=error.param))
    except GraderFailedError as error:
        return Result(error=JobError(code="grader_failed", message=str(error), param="grader"))
    except SandboxUnavailableError as error:
        return Result(error=JobError(code="sandbox_unavailable", message=str(error)))


def run_within_memory(kind: str, attempt: Attempt) -> Result:
    """Run the workload, and turn running out of memory into the job's error, without importing torch."""
    try:
        return run(kind, attempt)
    except PoolOutOfMemoryError:
        device = "GPU" if attempt.spec(JobSpec).base_model.hardware.device == "cuda" else "machine"
    except RuntimeError as error:
        if not isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise
        device = "GPU"
    remedy = "Keep the adapter on the shared pool" if kind == "merge" else "Use shorter prompts or shorter answers"
    message = f"The {device} ran out of memory. {remedy}, or ask the operator for a larger {device}."
    return Result(error=JobError(code="out_of_memory", message=message))


def _keep_torch_out() -> None:
    """Stop transformers from importing torch with its tokenizer, which would cost seconds and 250 MB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


if __name__ == "__main__":
    os.environ.update(ALLOCATOR | os.environ)
    if sys.argv[1] in ("admit", "train"):
        _keep_torch_out()
    this_attempt = Attempt()
    with reporting(this_attempt):
        this_attempt.post("result", run_within_memory(sys.argv[1], this_attempt))
    os._exit(0)  # tearing torch down takes seconds
