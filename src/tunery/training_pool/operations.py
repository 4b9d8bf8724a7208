"""Carries out the operations on one adapter of a training pool."""

import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from tunery.engine.model import LoadedModel
from tunery.learner.lora_state import LoraState
from tunery.memory.budget import DoesNotFitError, format_bytes
from tunery.memory.shared_training import AdapterBudget
from tunery.schemas import pool_operations as wire
from tunery.schemas.attempts import EventReport
from tunery.schemas.base import InvalidInputError
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.disk_share import require_room
from tunery.training_pool.meter import Meter
from tunery.training_pool.openmp import release_workers
from tunery.training_pool.residency import Residency, Resident, release_unused_memory
from tunery.training_pool.sampling.types import Sampling
from tunery.training_pool.turns import Steps, Turns

Result = wire.Created | wire.Scored | wire.Stepped | wire.Stored


class Sampler(Protocol):
    """Samples from any of the pool's adapters. It takes turns or meters its time, whichever it needs."""

    is_exact: bool  # whether its logprobs are the learner's
    batch_tokens: int

    def start(self, adapter: "Adapter", sampling: Sampling) -> None:
        """Begin a sampling, and return without waiting for its answers. If this raises, the sampling has ended.

        One thread starts all of an adapter's samplings, in order. The weights must be read within `still_weights`.
        """

    def forget(self, adapter: "Adapter") -> None:
        """Let go of whatever it holds for an adapter that is being dropped, whose samplings have all ended."""


@dataclass(frozen=True)
class Pool:
    """What all the adapters of a replica share."""

    model: LoadedModel
    sampler: Sampler
    meter: Meter
    turns: Turns
    notices: list[EventReport] = field(default_factory=list)
    budget: AdapterBudget | None = None  # None if the replica has one job, or its memory is unknown
    residency: Residency = field(default_factory=Residency)
    disk_share: int | None = None  # the bytes of files that each adapter may have, if there is a limit


class Adapter:
    """One caller's adapter. It runs one operation at a time, and any number of samplings beside that."""

    def __init__(self, pool: Pool, ticket: Ticket, folder: Path) -> None:
        self.ticket = ticket
        self.folder = folder
        self.received = folder / "received"  # the files that the caller has sent
        self.saved = folder / "saved"  # the files for the caller to fetch
        self.abandoned = threading.Event()  # set to abandon the operation in progress
        self.weights_lock = threading.Lock()  # held to change the weights or to copy them, and never taken in a turn
        self._pool = pool
        self._state: LoraState | None = None
        self._resident = Resident(0, lambda: self._state.tensors() if self._state else [], folder / "moved-out")

    @property
    def state(self) -> LoraState:
        if not self._state:
            raise InvalidInputError("The adapter has not been created.")
        return self._state

    def run(self, operation: wire.Operation) -> Result:
        if isinstance(operation, wire.Create):
            return self._create(operation)
        with self.in_memory():
            return self._run(operation)

    def start_sampling(self, sampling: Sampling) -> None:
        """Hand a sampling to the pool's sampler, or raise if it is refused."""
        if not self._state:
            raise InvalidInputError("The adapter has not been created.")
        for row in {id(row.prompt): row for row in sampling.rows}.values():
            self._require_valid([row.prompt.token_ids], row.max_tokens)
        self._pool.sampler.start(self, sampling)

    def in_memory(self, abandoned: threading.Event | None = None) -> AbstractContextManager[None]:
        """Keep the adapter's tensors in memory during a block, which may first wait for room. Blocks must not nest."""
        return self._pool.residency.holding(self._resident, abandoned or self.abandoned)

    def is_room_wanted(self) -> bool:
        """Return whether any adapter is waiting for room in memory."""
        return self._pool.residency.is_wanted

    @contextmanager
    def still_weights(self, abandoned: threading.Event) -> Iterator[LoraState]:
        """Keep the weights in memory and unchanged during a block, for a sampler to copy or publish them."""
        with self.in_memory(abandoned), self.weights_lock:
            yield self.state

    def _run(self, operation: wire.Operation) -> Result:
        match operation:
            case wire.Forward() | wire.ForwardBackward():
                return self._score(operation)
            case wire.OptimStep():
                with self.weights_lock, self.turn(is_brief=True):
                    return self.state.optim_step(operation)
            # Files are read and written outside any turn, so they hold nobody up and are not billed.
            case wire.Save():
                shutil.rmtree(self.saved, ignore_errors=True)
                self.state.save(self.saved, operation.with_optimizer)
            case wire.Load():
                with self._using_received_files(), self.weights_lock:
                    self.state.load(self.received, operation.with_optimizer)
        return wire.Stored(version=self.state.version)

    def turn(
        self, is_brief: bool = False, sampling: Sampling | None = None
    ) -> AbstractContextManager[Callable[[], None]]:
        """Wait for a turn at the model, for the operation or a sampling. Yield the function that offers it back."""
        if sampling:
            return self._pool.turns.turn(self.ticket, sampling.abandoned, is_brief, sampling.account.step)
        return self._pool.turns.turn(self.ticket, self.abandoned, is_brief)

    def take_steps(self, steps: Steps, abandoned: threading.Event) -> None:
        """Take the steps in this adapter's turns at the model, or along with its neighbours' steps."""
        self._pool.turns.take_steps(self.ticket, abandoned, steps)

    def move_out(self) -> None:
        """Free the adapter's memory until its next operation."""
        self._pool.residency.move_out(self._resident)
        release_unused_memory()
        release_workers()

    def drop(self) -> None:
        """Free all that the adapter holds. Its operation and its samplings must have ended."""
        try:
            self._pool.sampler.forget(self)
        finally:
            self._pool.residency.forget(self._resident)
            self._state = None
            self._pool.meter.forget(self.ticket.adapter_id)
            shutil.rmtree(self.folder, ignore_errors=True)

    def _create(self, request: wire.Create) -> wire.Created:
        pool = self._pool
        if self._state:
            raise InvalidInputError("The adapter has already been created.")
        pool.residency.forget(self._resident)  # an operation that came too early may have admitted it, at no size
        self._resident.bytes = self._size_of(request)
        with self._using_received_files(), self.in_memory():
            state = LoraState(pool.model, request, self.received if request.warm_start else None)
            require_room(sum(tensor.nbytes for tensor in state.weights.tensors), pool.disk_share)
            self._state = state
        return wire.Created(
            context_length=pool.model.entry.context_length,
            vocabulary_size=self._vocabulary_size,
            end_ids=sorted(pool.model.end_ids),
            sampling_tokens=pool.sampler.batch_tokens,
            exact_sampler=pool.sampler.is_exact,
            notices=pool.notices,
        )

    def _size_of(self, request: wire.Create) -> int:
        """Return what the adapter counts against the replica's budget, or refuse it if it is too large."""
        budget = self._pool.budget
        if not budget:
            return 0
        size = budget.size_of(request.rank, request.keeps_reference)
        if not budget.takes(request.rank, request.keeps_reference):
            raise DoesNotFitError(
                f"An adapter of rank {request.rank} needs {format_bytes(size)}, and this shared replica has no room "
                "for it. Lower lora_rank, or use dedicated compute.",
                "lora_rank",
            )
        return size

    def _score(self, request: wire.Forward | wire.ForwardBackward) -> wire.Scored:
        self._require_valid(datum.token_ids for datum in request.data)
        self._require_known(max(max(datum.targets) for datum in request.data))
        state = self.state
        with self.turn() as state.on_progress:
            return state.forward(request) if isinstance(request, wire.Forward) else state.forward_backward(request)

    @property
    def _vocabulary_size(self) -> int:
        return int(self._pool.model.network.get_input_embeddings().num_embeddings)

    def _require_valid(self, sequences: Iterable[list[int]], answer_tokens: int = 0) -> None:
        """Refuse input that the model cannot take. On a GPU, an unknown token would end the whole pool."""
        limit = self._pool.model.entry.context_length
        for sequence in sequences:
            self._require_known(max(sequence))
            if (length := len(sequence) + answer_tokens) > limit:
                raise DoesNotFitError(f"A sequence has {length:,} tokens, and the limit is {limit:,}. Shorten it.")

    def _require_known(self, token_id: int) -> None:
        if token_id >= self._vocabulary_size:
            raise InvalidInputError(f"The model has no token {token_id}. Is it from another model's tokenizer?")

    @contextmanager
    def _using_received_files(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise InvalidInputError("The adapter's files must be sent first.") from None
        finally:
            shutil.rmtree(self.received, ignore_errors=True)
