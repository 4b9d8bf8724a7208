"""A trainer's steps: wait for the tenant's scored episodes, and learn from them."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from tunery.engine.attempt import Attempt
from tunery.engine.model import LoadedModel
from tunery.learner.grpo import Learner
from tunery.learner.types import Outcome, Rollout, StepDroppedError
from tunery.memory.budget import DoesNotFitError
from tunery.schemas.attempts import JobSpec
from tunery.schemas.base import InvalidInputError
from tunery.schemas.trainers import ScoredEpisode, StepRequest

POLL_SECONDS = 0.2
_REPORTED = ("loss", "gradient_norm", "groups_without_signal", "kl", "clipped_share", "sampler_mismatch")


class External:
    def __init__(
        self, attempt: Attempt, spec: JobSpec, model: LoadedModel, start: Path | None, on_progress: Callable[[], None]
    ) -> None:
        self._attempt, self._settings, self._on_progress = attempt, spec.hyperparameters, on_progress
        self._vocabulary = model.network.get_input_embeddings().num_embeddings
        self._context_length = model.entry.context_length
        self.trainee = Learner(model, self._settings, spec.seed, start, corrects=True)

    def train(self, step: int) -> Outcome:
        request, settings, version = self._next(), self._settings, self.trainee.version
        started, episodes = time.monotonic(), [episode for group in request.groups for episode in group]
        groups = [[each for episode in group for each in sequences(episode, version)] for group in request.groups]
        if (highest := max(max(each.token_ids) for group in groups for each in group)) >= self._vocabulary:
            raise InvalidInputError(f"groups: the model has no token {highest}. Was it sampled from another?", "groups")
        if (longest := max(len(each.token_ids) for group in groups for each in group)) > self._context_length:
            problem = f"an episode has {longest:,} tokens, and the trainer has memory for {self._context_length:,}"
            raise DoesNotFitError(f"groups: {problem}. Shorten it.", "groups")
        rate, recipe = request.learning_rate or settings.learning_rate, request.recipe or settings.recipe
        self.trainee.adjust(rate, recipe, request.scale_rewards)
        report = self.trainee.step(groups, self._on_progress)
        metrics = {name: value for name in _REPORTED if (value := getattr(report, name)) is not None} | {
            "train_mean_reward": (reward := fmean(episode.reward for episode in episodes)),
            "train_groups": len(groups),
            "train_samples": len(episodes),
            "train_stale": sum(sequences(episode, version)[0].policy_version != version for episode in episodes),
            "train_tokens": report.trained_tokens,
            "seconds": round(time.monotonic() - started, 3),
        }
        data = metrics | {"updated": report.updated}
        return Outcome(f"reward {reward:.3f}", data, metrics, tokens=report.trained_tokens)

    def validate(self, step: int) -> None:
        """The tenant does its own."""

    def finish(self) -> None:
        """It has no grader whose failure could end it."""

    def _next(self) -> StepRequest:
        while not (content := self._attempt.get("step")):
            self._on_progress()
            if self._attempt.pausing:
                raise StepDroppedError
            time.sleep(POLL_SECONDS)
        return StepRequest.model_validate_json(content)


def sequences(episode: ScoredEpisode, version: int) -> list[Rollout]:
    """Turns make one sequence for as long as each prompt begins with all the tokens before it."""
    oldest = min(version - 1 if turn.trainer_step is None else turn.trainer_step for turn in episode.turns)
    found: list[Rollout] = []
    for turn in episode.turns:
        prompt = turn.prompt_token_ids
        last = found.pop() if found and prompt[: len(found[-1].token_ids)] == found[-1].token_ids else None
        sampled, logprobs = (last.sampled, last.logprobs) if last else ([], [])
        given = len(prompt) - len(sampled)
        sampled, logprobs = sampled + [False] * given + [True] * len(turn.token_ids), logprobs + [0.0] * given
        found.append(
            Rollout(
                prompt + turn.token_ids, sampled, logprobs + turn.logprobs, oldest, episode.reward, sequel=bool(found)
            )
        )
    return found
