"""Rank 0, which spreads an operation's passes over all the ranks and adds up their gradients.

The passes are scored in rounds, of one pass for each rank. Between two rounds the followers hold nothing that the
operation needs, so another adapter's operation can run there.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch.nn.utils import parameters_to_vector

from tunery.engine.model import LoadedModel
from tunery.learner.distributed import commands
from tunery.learner.distributed.ranks import RankLostError, Ranks
from tunery.learner.distributed.sharded_network import shards_of
from tunery.learner.likelihood import Grammars
from tunery.learner.network import LoraWeights
from tunery.learner.paths import network_for
from tunery.learner.scoring import PassResult, Round, score_pass
from tunery.schemas.pool_operations import Forward, ForwardBackward


class Leader:
    """The `Scorer` of a model that is loaded on several ranks. One thread at a time may be in a round."""

    def __init__(self, model: LoadedModel, ranks: Ranks) -> None:
        self.passes_at_once = ranks.count
        self._model = model
        self._ranks = ranks
        self._shards = shards_of(model)
        # Stands for the operation whose weights the followers have. Weights never change during an operation.
        self._weights_sent_for: object = None

    def score_rounds(
        self, weights: LoraWeights, request: Forward | ForwardBackward, grammars: Grammars, rounds: Sequence[Round]
    ) -> Iterator[list[PassResult]]:
        operation = object()
        for passes in rounds:
            if len(passes) == 1 and not self._shards:
                yield [score_pass(self._model, weights, passes[0], request.temperature, request.loss, grammars)]
                continue
            if len(passes) > 1 and self._weights_sent_for is not operation:
                self._weights_sent_for = None
                self._send_weights(weights)
                self._weights_sent_for = operation
            yield self._score_round(weights, request, grammars, passes)

    def _send_weights(self, weights: LoraWeights) -> None:
        shapes = {name: (down.shape, up.shape) for name, (down, up) in weights.matrices.items()}
        self._tell_all(commands.MakeRoom(shapes=shapes, scale=weights.scale))
        _raise_any_error(self._replies())
        if shapes:
            flat = parameters_to_vector(tensor.detach() for tensor in weights.tensors)
            self._tell_all(commands.TakeWeights())
            self._ranks.broadcast(flat)

    def _score_round(
        self, weights: LoraWeights, request: Forward | ForwardBackward, grammars: Grammars, passes: Round
    ) -> list[PassResult]:
        learns = torch.is_grad_enabled() and request.loss is not None
        orders = [self._order(rank, request, passes, learns) for rank in self._ranks.followers]
        for rank, message in enumerate([order.encoded() for order in orders], 1):
            self._ranks.send(message, rank)
        try:
            with self._shards.gathering(orders[0].extent) if self._shards else nullcontext():
                own = score_pass(self._model, weights, passes[0], request.temperature, request.loss, grammars)
        except RankLostError:
            raise
        except Exception:
            self._replies()  # or the next operation would read them
            raise
        replies = self._replies()
        _raise_any_error(replies)
        if with_gradient := {index for reply in replies for index in reply.with_gradient}:
            self._add_gradients(weights.tensors, with_gradient)
        return [own, *(reply.result for reply in replies if reply.result)]

    def _order(self, rank: int, request: Forward | ForwardBackward, passes: Round, learns: bool) -> commands.Score:
        encoded_pass = None
        if rank < len(passes):
            named = {datum.schema_index for datum in passes[rank] if datum.schema_index is not None}
            encoded_pass = commands.Pass(
                data=list(passes[rank]),
                schemas={index: request.schemas[index] for index in named},
                temperature=request.temperature,
                loss=request.loss,
            ).model_dump_json()
        return commands.Score(
            encoded_pass=encoded_pass,
            extent="backward" if learns else "forward",
            keeps_gradient=learns and len(passes) > 1,
            gathers=self._shards is not None and rank - rank % self._shards.count < len(passes),
            shares_prefixes=network_for(self._model).shares_prefixes,
        )

    def _add_gradients(self, tensors: list[torch.Tensor], with_gradient: set[int]) -> None:
        """Add the followers' gradients to the leader's. As on one rank, a tensor that no pass reached gets none."""
        sizes = [tensor.numel() for tensor in tensors]
        total = tensors[0].new_zeros(sum(sizes))
        self._tell_all(commands.GiveGradient())
        self._ranks.sum_on_leader(total)
        for index, (tensor, part) in enumerate(zip(tensors, total.split(sizes), strict=True)):
            if index in with_gradient:
                gradient = part.view_as(tensor)
                tensor.grad = gradient.clone() if tensor.grad is None else tensor.grad.add_(gradient)

    def _tell_all(self, command: commands.Command) -> None:
        message = command.encoded()
        for rank in self._ranks.followers:
            self._ranks.send(message, rank)

    def _replies(self) -> list[commands.Reply]:
        messages = [self._ranks.receive(rank) for rank in self._ranks.followers]
        return list(map(commands.Reply.model_validate_json, messages))


def _raise_any_error(replies: list[commands.Reply]) -> None:
    for rank, reply in enumerate(replies, 1):
        if reply.error:
            raise reply.error.exception(rank)
