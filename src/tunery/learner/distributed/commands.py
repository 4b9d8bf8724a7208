"""What the leader tells a follower to do, and what the follower replies. All of it is sent as JSON.

Whatever can fail on one rank, such as allocating a buffer, is a command with a reply. The leader orders a collective
only after every reply has told of success, so a failure never leaves some ranks waiting in one.
"""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from torch import OutOfMemoryError

from tunery.engine.faults import printable
from tunery.learner.scoring import PassResult
from tunery.schemas.base import InvalidInputError
from tunery.schemas.pool_operations import Datum, JsonSchema, Loss

# How much of a sharded base is gathered: the output head alone, each layer once, or each layer again on the way back.
Extent = Literal["head", "forward", "backward"]
Shape = tuple[int, int]


class Message(BaseModel):
    """The base of every command and reply."""

    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")

    def encoded(self) -> bytes:
        return self.model_dump_json().encode()


class MakeRoom(Message):
    """Let go of the last adapter's weights, and allocate the next one's. Gives a `Reply`."""

    command: Literal["make_room"] = "make_room"
    shapes: dict[str, tuple[Shape, Shape]]  # of each layer's A and B
    scale: float


class TakeWeights(Message):
    """Receive the weights that there is now room for."""

    command: Literal["take_weights"] = "take_weights"


class Pass(Message):
    """One rank's part of a round."""

    data: list[Datum]
    schemas: dict[int, JsonSchema]  # those that the data name, by their index
    temperature: float
    loss: Loss | None


class Score(Message):
    """Take part in a round. Gives a `Reply`."""

    command: Literal["score"] = "score"
    # A `Pass`, or None if the rank has nothing to learn from. It is parsed later, so that a bad one fails alone.
    encoded_pass: str | None
    extent: Literal["forward", "backward"]
    keeps_gradient: bool  # whether `GiveGradient` may follow, even if this rank's is all zeros
    gathers: bool  # whether the base is sharded, and any rank that shares it with this one has a pass
    shares_prefixes: bool  # the result of the probe, which on a sharded base only the leader runs


class GiveGradient(Message):
    """Add the last round's gradient to the leader's."""

    command: Literal["give_gradient"] = "give_gradient"


class Gather(Message):
    """Supply this rank's shards for a pass that the leader runs alone, as when it samples."""

    command: Literal["gather"] = "gather"
    extent: Extent


Command = MakeRoom | TakeWeights | Score | GiveGradient | Gather
COMMANDS: TypeAdapter[Command] = TypeAdapter(Annotated[Command, Field(discriminator="command")])

# The types by which a training pool tells what an exception means. torch's exceptions are known by their messages.
_ERROR_TYPES = (InvalidInputError, FloatingPointError, MemoryError, OSError, RuntimeError, ValueError)


class Error(Message):
    """An exception on a follower."""

    type_name: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, error: Exception) -> Self:
        known = next((each for each in _ERROR_TYPES if isinstance(error, each)), ValueError)
        if isinstance(error, OutOfMemoryError):
            known = MemoryError
        message = str(error) if isinstance(error, known) else repr(error)
        param = error.param if isinstance(error, InvalidInputError) else None
        return cls(type_name=known.__name__, message=printable(message), param=param)

    def exception(self, rank: int) -> Exception:
        """Return an exception that means the same as the follower's did. A fault of its machine names the rank."""
        known = next(each for each in _ERROR_TYPES if each.__name__ == self.type_name)
        if known in (OSError, RuntimeError):  # or the operator would take the leader's GPU for the faulty one
            return known(f"rank {rank} reported: {self.message}")
        error = InvalidInputError(self.message, self.param) if known is InvalidInputError else known(self.message)
        error.add_note(f"It was raised on rank {rank} of the learner.")
        return error


class Reply(Message):
    """How a command ended."""

    error: Error | None = None
    result: PassResult | None = None
    with_gradient: list[int] = []  # the indices of the adapter's tensors that the pass gave a gradient
