"""The tasks of a reinforcement job. To give tasks a new field, see `job_options.py`."""

from pydantic import Field, model_validator

from tunery.schemas.base import TASK_NAME, Input, Name
from tunery.schemas.environments import AnyEnvironment, graded_by_its_environment
from tunery.schemas.graders import AnyGrader
from tunery.schemas.job_options import TaskOptions

MAX_TASKS = 8


class Task(Input, TaskOptions):
    """One of the datasets that a job trains on, with its grader."""

    name: str = Field(pattern=TASK_NAME, description="Empty only for the single task of a job that lists none.")
    training_file: Name
    validation_file: Name | None = None
    grader: AnyGrader
    evaluation_grader: AnyGrader | None = None
    environment: AnyEnvironment | None = None
    weight: float = Field(
        1.0, ge=0.001, le=1000, description="The task's share of the prompts, relative to the other tasks' weights."
    )

    _default_grader = model_validator(mode="before")(graded_by_its_environment)

    def param(self, field: str) -> str:
        """Return the name of one of the task's fields in errors. Workloads ask for its files by the same names."""
        return f"tasks.{self.name}.{field}" if self.name else field

    @property
    def files(self) -> dict[str, str]:
        """The ids of the task's files, by the names that `param` gives them."""
        ids = {"training_file": self.training_file, "validation_file": self.validation_file}
        return {self.param(field): file_id for field, file_id in ids.items() if file_id}

    @property
    def validation_source(self) -> str:
        """The field that names the file of the task's validation rows. A job's share takes them from training."""
        return "validation_file" if self.validation_file else "training_file"

    @property
    def graders_by_field(self) -> dict[str, AnyGrader]:
        graders = {"grader": self.grader, "evaluation_grader": self.evaluation_grader}
        return {field: grader for field, grader in graders.items() if grader}

    @property
    def graders(self) -> list[AnyGrader]:
        return list(self.graders_by_field.values())
