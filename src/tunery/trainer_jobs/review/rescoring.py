"""Tries a revised grader for a job: on its stored rollouts, and against its files."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from statistics import fmean

from tunery.accounts.callers import Caller
from tunery.core.scope import get_owned
from tunery.datasets.rows import read_rows
from tunery.environments.hosts import needs_reward, open_environment
from tunery.files.tables import FileRow
from tunery.graders import variables
from tunery.graders.scorers import open_scorer, templates, with_fields
from tunery.graders.types import Answer
from tunery.grading import pinning
from tunery.grading.grader_runs import Deadline, GraderRuns
from tunery.schemas.graders import AnyGrader
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.rollouts import RescoreRequest, Rescoring, RevisedScore, ScoreChange
from tunery.trainer_jobs.jobs import tasks
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review import rollouts

CHANGES_SHOWN = 10
GROUPS_AT_ONCE = 8
Scores = Sequence[float | None]


def rescore(runs: GraderRuns, caller: Caller, job_id: str, request: RescoreRequest) -> Rescoring:
    with runs.platform.db.read() as session:
        task = tasks.named(job := get_owned(session, JobRow, caller.tenant_id, job_id), request.task)
    settings, grader = Hyperparameters(**job.hyperparameters), pinning.pin(runs.platform, caller, request.grader)
    stored = rollouts.latest_groups(
        runs.platform, caller.tenant_id, job_id, request.step, request.groups, task.name or None
    )
    deadline, errors = Deadline("Ask for fewer groups."), 0
    pairs: list[tuple[Scores, Scores]] = []
    changes: list[ScoreChange] = []
    scores: dict[str, RevisedScore] = {}
    with runs.host(caller, grader, settings.grader_timeout_seconds) as host, open_scorer(grader, host) as scorer:
        host.progress.update(global_step=job.step, max_steps=job.total_steps or 1)
        while groups := list(itertools.islice(stored, GROUPS_AT_ONCE)):
            deadline.check()
            answered = [
                (
                    [
                        Answer(r.answer, r.finish_reason, r.reasoning, ids, r.turns, r.environment_reward)
                        for r, ids in g
                    ],
                    g[0][0].item,
                )
                for g in groups
            ]
            for group, replies in zip(groups, scorer.score_many(answered), strict=True):
                rescored = [
                    ScoreChange(
                        rollout=old, score=new.score(settings.grader_error_score), parts=new.parts, error=new.error
                    )
                    for (old, _), new in zip(group, replies, strict=True)
                ]
                pairs.append(([each.rollout.score for each in rescored], [each.score for each in rescored]))
                errors += sum(bool(each.error) for each in rescored)
                changes = _largest([*changes, *rescored])
                if request.every_score:
                    scores |= {
                        each.rollout.id: RevisedScore(**each.model_dump(exclude={"rollout"})) for each in rescored
                    }
    return Rescoring(
        groups=len(pairs),
        samples=sum(len(before) for before, _ in pairs),
        changed=sum(old != new for pair in pairs for old, new in zip(*pair, strict=True)),
        errors=errors,
        mean_before=_mean(before for before, _ in pairs),
        mean_after=_mean(after for _, after in pairs),
        groups_with_new_winner=sum(
            bool(_winners(after)) and _winners(before) != _winners(after) for before, after in pairs
        ),
        groups_without_signal_before=sum(not _winners(before) for before, _ in pairs),
        groups_without_signal_after=sum(not _winners(after) for _, after in pairs),
        changes=changes,
        scores=scores,
    )


def check_revision(
    runs: GraderRuns, caller: Caller, job_id: str, given: AnyGrader, task: str | None = None
) -> AnyGrader:
    """The grader, pinned. What admission would refuse is refused here, while the job is still safely paused."""
    with runs.platform.db.read() as session:
        revised = tasks.named(get_owned(session, JobRow, caller.tenant_id, job_id), task)
    grader = runs.validate(caller, given)
    if needs_reward(grader):
        pinning.check_environment(runs.platform, caller, environment := revised.environment, [grader])
        with runs.host(caller, grader, environment=environment) as host, open_environment(environment, host, [grader]):
            pass
    for name, file_id in revised.files.items():
        if variables.row_variables(templates(grader)):
            with runs.platform.db.read() as session:
                file = get_owned(session, FileRow, caller.tenant_id, file_id)
            with runs.host(caller, grader) as host:
                rows = read_rows(runs.scratch.download(file.blob_key, host.folder / name), name, file.dataset)
                deque(with_fields(rows, name, grader), maxlen=0)
    return grader


def _largest(changes: Sequence[ScoreChange]) -> list[ScoreChange]:
    """One for each different answer."""
    distinct = {each.rollout.answer: each for each in changes if each.error or each.score != each.rollout.score}
    ordered = sorted(
        distinct.values(), key=lambda each: (not each.error, -abs((each.score or 0) - (each.rollout.score or 0)))
    )
    return ordered[:CHANGES_SHOWN]


def _winners(scores: Scores) -> set[int]:
    """None if all are equal, since such a group teaches nothing."""
    values = {score for score in scores if score is not None}
    return {at for at, score in enumerate(scores) if score == max(values)} if len(values) > 1 else set()


def _mean(groups: Iterable[Scores]) -> float | None:
    values = [score for scores in groups for score in scores if score is not None]
    return fmean(values) if values else None
