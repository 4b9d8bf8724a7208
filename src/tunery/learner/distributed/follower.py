"""A rank above 0, which carries out the leader's commands."""

import logging
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NoReturn

import torch
from torch.nn.utils import parameters_to_vector

from tunery.engine.grammar import compile_schemas
from tunery.engine.model import LoadedModel
from tunery.learner.distributed import commands
from tunery.learner.distributed.ranks import LEADER, RankLostError, Ranks, joined
from tunery.learner.distributed.sharded_network import shards_of
from tunery.learner.network import NO_LORA, LoraWeights
from tunery.learner.paths import network_for
from tunery.learner.scoring import PassResult, score_pass

logger = logging.getLogger(__name__)


def follow(model: LoadedModel) -> NoReturn:
    """Work for the leader until a rank is lost, and then raise `RankLostError`. The leader may idle for any time."""
    ranks = joined()
    follower = _Follower(model, ranks)
    while True:
        follower.carry_out(commands.COMMANDS.validate_json(ranks.receive(LEADER, patiently=True)))


class _Follower:
    """Holds a copy of the latest adapter's weights, and the latest round's gradient until the leader asks for it."""

    def __init__(self, model: LoadedModel, ranks: Ranks) -> None:
        self._model = model
        self._ranks = ranks
        self._shards = shards_of(model)
        self._weights = NO_LORA  # its matrices are views of `_flat_weights`
        self._flat_weights = torch.empty(0)
        self._flat_gradient: torch.Tensor | None = None

    def carry_out(self, command: commands.Command) -> None:
        match command:
            case commands.MakeRoom():
                self._reply(lambda: self._make_room(command))
            case commands.TakeWeights():
                self._ranks.broadcast(self._flat_weights)
            case commands.Score():
                self._reply(lambda: self._score(command))
            case commands.GiveGradient():
                assert self._flat_gradient is not None
                self._ranks.sum_on_leader(self._flat_gradient)
                self._flat_gradient = None
            case commands.Gather():
                assert self._shards
                with self._shards.gathering(command.extent):
                    pass

    def _reply(self, work: Callable[[], commands.Reply]) -> None:
        self._flat_gradient = None  # the leader does not ask for that of a round that failed
        try:
            reply = work()
        except RankLostError:
            raise
        except Exception as error:
            logger.warning("Rank %d of the learner failed its part of an operation", self._ranks.rank, exc_info=True)
            reply = commands.Reply(error=commands.Error.of(error))
        # The leader reads replies only after its own pass.
        self._ranks.send(reply.encoded(), LEADER, patiently=True)

    def _make_room(self, command: commands.MakeRoom) -> commands.Reply:
        self._weights = NO_LORA
        self._flat_weights = torch.empty(0)
        sizes = [math.prod(shape) for pair in command.shapes.values() for shape in pair]
        self._flat_weights = torch.empty(sum(sizes), device=self._ranks.device)
        parts = iter(self._flat_weights.split(sizes))

        def matrix(shape: commands.Shape) -> torch.Tensor:
            part: torch.Tensor = next(parts)
            return part.view(shape).detach().requires_grad_()

        matrices = {name: (matrix(down), matrix(up)) for name, (down, up) in command.shapes.items()}
        self._weights = LoraWeights(matrices, command.scale)
        return commands.Reply()

    def _score(self, command: commands.Score) -> commands.Reply:
        network_for(self._model).shares_prefixes = command.shares_prefixes
        tensors = self._weights.tensors
        gathering = self._shards.gathering(command.extent) if self._shards and command.gathers else nullcontext()
        try:
            with gathering, torch.set_grad_enabled(command.extent == "backward"):
                result = self._score_pass(command.encoded_pass) if command.encoded_pass else None
            if command.keeps_gradient:
                gradients = (torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in tensors)
                self._flat_gradient = parameters_to_vector(gradients)
            with_gradient = [index for index, tensor in enumerate(tensors) if tensor.grad is not None]
            return commands.Reply(result=result, with_gradient=with_gradient)
        finally:
            for tensor in tensors:
                tensor.grad = None

    def _score_pass(self, encoded: str) -> PassResult:
        own = commands.Pass.model_validate_json(encoded)
        grammars = dict(zip(own.schemas, compile_schemas(self._model, list(own.schemas.values())), strict=True))
        return score_pass(self._model, self._weights, own.data, own.temperature, own.loss, grammars)
