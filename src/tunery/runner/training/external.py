"""A trainer's steps: wait for the tenant's scored episodes, store them as rollouts, and learn from them.

A trainer is a job whose episodes are sampled and scored outside it, by the tenant's own code.
"""

import time
from collections.abc import Callable
from statistics import fmean

from tunery.engine.attempt import Attempt
from tunery.learner.steps.grpo import Learner
from tunery.learner.steps.types import Rollout
from tunery.memory.budget import DoesNotFitError
from tunery.runner.training.episode_reports import EpisodeReporter
from tunery.runner.training.method import Outcome, StepDroppedError
from tunery.runner.training.pool import JobAdapter
from tunery.runner.training.transcripts import Transcriber
from tunery.schemas.attempts import EventReport, JobSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.trainers import ScoredEpisode, StepRequest

POLL_SECONDS = 0.2
_REPORTED = ("loss", "gradient_norm", "groups_without_signal", "kl", "clipped_share", "sampler_mismatch")


class External:
    """The `Method` of a trainer."""

    def __init__(self, attempt: Attempt, spec: JobSpec, adapter: JobAdapter, on_progress: Callable[[], None]) -> None:
        self._attempt = attempt
        self._settings = spec.hyperparameters
        self._on_progress = on_progress
        self._vocabulary_size = adapter.created.vocabulary_size
        self._context_length = adapter.created.context_length
        model = adapter.model
        self._reporter = EpisodeReporter(Transcriber(model.tokenizer, model.entry, model.end_ids))
        self.learner = Learner(adapter.pool, self._settings, corrects_mismatch=True)

    def train(self, step: int) -> Outcome:
        request = self._wait_for_step()
        started = time.monotonic()
        version = self.learner.version
        episodes = [episode for group in request.groups for episode in group]
        groups = [
            [rollout for episode in group for rollout in episode_rollouts(episode, version)] for group in request.groups
        ]
        token_ids = [rollout.token_ids for group in groups for rollout in group]
        highest_id = max(map(max, token_ids))
        if highest_id >= self._vocabulary_size:
            raise InvalidInputError(
                f"groups: the model has no token {highest_id}. Was the episode sampled from another model?", "groups"
            )
        longest = max(map(len, token_ids))
        if longest > self._context_length:
            problem = f"an episode has {longest:,} tokens, and the trainer has memory for {self._context_length:,}"
            raise DoesNotFitError(f"groups: {problem}. Shorten it.", "groups")
        batches, metrics = self._reporter.read(step, request.groups)
        for batch in batches:
            self._attempt.post("events" if isinstance(batch, EventReport) else "rollouts", batch)
            self._on_progress()
        self.learner.adjust(
            request.learning_rate or self._settings.learning_rate,
            request.recipe or self._settings.recipe,
            request.scale_rewards,
        )
        report = self.learner.step(groups)
        reward = fmean(episode.reward for episode in episodes)
        metrics |= {name: value for name in _REPORTED if (value := getattr(report, name)) is not None} | {
            "train_mean_reward": reward,
            "train_groups": len(groups),
            "train_samples": len(episodes),
            "train_stale": sum(episode_rollouts(episode, version)[0].policy_version != version for episode in episodes),
            "train_tokens": report.trained_tokens,
            "seconds": round(time.monotonic() - started, 3),
        }
        return Outcome(
            f"reward {reward:.3f}", metrics | {"updated": report.updated}, metrics, tokens=report.trained_tokens
        )

    def validate(self, step: int) -> None:
        """Do nothing: the tenant's own code validates a trainer."""

    def finish(self) -> None:
        """Do nothing: a trainer has no grader whose failures could end it."""

    def stop(self) -> None:
        """Do nothing: a trainer does not work ahead."""

    def _wait_for_step(self) -> StepRequest:
        while not (content := self._attempt.get("step")):
            self._on_progress()
            if self._attempt.pausing:
                raise StepDroppedError
            time.sleep(POLL_SECONDS)
        return StepRequest.model_validate_json(content)


def episode_rollouts(episode: ScoredEpisode, version: int) -> list[Rollout]:
    """Join an episode's turns into rollouts. A turn whose prompt begins with the whole last rollout extends it.

    Every rollout gets the oldest adapter version that sampled any turn. A turn whose version is unknown counts as
    stale, which means older than the current `version`.
    """
    oldest = min(version - 1 if turn.trainer_step is None else turn.trainer_step for turn in episode.turns)
    rollouts: list[Rollout] = []
    for turn in episode.turns:
        prompt = turn.prompt_token_ids
        sampled = [False] * len(prompt) + [True] * len(turn.token_ids)
        logprobs = [0.0] * len(prompt) + turn.logprobs
        if rollouts and prompt[: len(rollouts[-1].token_ids)] == rollouts[-1].token_ids:
            last = rollouts.pop()
            sampled[: len(last.sampled)] = last.sampled
            logprobs[: len(last.logprobs)] = last.logprobs
        rollouts.append(
            Rollout(
                prompt + turn.token_ids, sampled, logprobs, oldest, episode.reward, continues_episode=bool(rollouts)
            )
        )
    return rollouts
