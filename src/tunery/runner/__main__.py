"""A workload that runs to an end: `python -m tunery.runner admit|train|merge|evaluate`."""

import os
import sys

from tunery.engine.attempt import Attempt
from tunery.engine.card import ALLOCATOR, GpuUnavailableError
from tunery.graders.sandbox.process import SandboxUnavailableError
from tunery.memory.budget import DoesNotFitError
from tunery.runner.scoring import GraderFailedError
from tunery.schemas.attempts import EvaluationSpec, JobSpec, MergeSpec, Result
from tunery.schemas.base import InvalidInputError
from tunery.schemas.jobs import JobError


def run(kind: str, attempt: Attempt) -> Result:
    """Faults that a retry cannot mend become the job's error. Any other ends the process, to be retried."""
    # Each kind is imported late, so that the attempt is beating during the seconds that torch takes.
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
        attempt.unbilled = (spec := attempt.spec(JobSpec)).restarted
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
    try:
        return run(kind, attempt)
    except RuntimeError as error:
        if not isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise
    remedy = (
        "Keep the adapter on the shared pool" if kind == "merge" else "Lower max_completion_tokens, shorten the prompts"
    )
    advice = f"{remedy}, or ask the operator for a larger GPU."
    return Result(error=JobError(code="out_of_memory", message=f"The GPU ran out of memory. {advice}"))


if __name__ == "__main__":
    os.environ.update(ALLOCATOR | os.environ)
    link = Attempt()
    link.post("result", run_within_memory(sys.argv[1], link))
    os._exit(0)  # tearing torch down takes seconds
