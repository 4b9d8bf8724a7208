"""Works through one adapter's samplings on the embedded sampler, those of the earliest step first.

However many samplings an adapter has, it has one thread, one claim on the model's turns, and one copy of its weights.
Samplings whose prompts have seeds of their own are merged into cohorts as they arrive, and all the cohorts share each
pass. Any other sampling runs by itself, so that its batches, and with them its answers, do not depend on timing.

A run is the work that is done from one copy of the weights. After an update, new samplings wait for the run to end.
"""

import bisect
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from tunery.engine.model import LoadedModel
from tunery.learner.decoding.batches import FrozenWeights, advance
from tunery.schemas.models import MAX_SAMPLED_ROWS
from tunery.training_pool.cache_room import CacheRoom, Reservation
from tunery.training_pool.meter import Account
from tunery.training_pool.openmp import release_workers
from tunery.training_pool.operations import Adapter
from tunery.training_pool.sampling.cohorts import Cohort, Request, cohorts_of
from tunery.training_pool.turns import AbandonedError

# A run with at most this many passes of prompts left is prefilled in a neighbour's turn, so that it can join in.
SHORT_PREFILL = 4
# A run keeps its KV cache for this many times as long as prefilling it took, which bounds the work that is repeated.
HOLD_FOR_PREFILLS = 5
# Rows that hold up to this many tokens of KV cache each are taken to cost the same in a pass.
SHORT_ROW_TOKENS = 512
# A new cohort waits until the others have decoded for this many times as long as the last prefill took. Meanwhile more
# samplings arrive, and what their prompts have in common is then prefilled only once.
DECODE_FOR_PREFILLS = 2
# Each cohort in a pass has its own calls of attention.
MAX_COHORTS = 8


class Lane:
    """One adapter's queue of samplings, and the thread that runs them."""

    def __init__(self, model: LoadedModel, room: CacheRoom, adapter: Adapter) -> None:
        self.model = model
        self.room = room
        self.adapter = adapter
        self._lock = threading.Lock()
        self._queue: list[Request] = []  # by step, and then in order of arrival
        self._thread = ThreadPoolExecutor(1)
        self._is_draining = False

    def add(self, request: Request) -> None:
        with self._lock:
            bisect.insort(self._queue, request, key=lambda each: each.sampling.request.step)
            if not self._is_draining:
                self._is_draining = True
                self._thread.submit(self._drain)

    def take(self, wants: Callable[[Request], bool]) -> list[Request]:
        """Remove requests from the front of the queue for as long as they are wanted, and return them."""
        with self._lock:
            count = next((place for place, each in enumerate(self._queue) if not wants(each)), len(self._queue))
            taken = self._queue[:count]
            del self._queue[:count]
            return taken

    def close(self) -> None:
        """Wait until the thread has let go of the adapter."""
        self._thread.shutdown()

    def _drain(self) -> None:
        while request := self._next():
            run = Run(self, request)
            try:
                run.finish()
            except Exception as error:
                run.fail(error)
        release_workers()

    def _next(self) -> Request | None:
        """Return the request to begin a run with. Those that were abandoned go first, since they only have to end."""
        with self._lock:
            self._is_draining = bool(self._queue)
            abandoned = (place for place, each in enumerate(self._queue) if each.sampling.abandoned.is_set())
            return self._queue.pop(next(abandoned, 0)) if self._queue else None


class Run:
    """The `Steps` of the samplings that use one copy of the weights. They may be taken on a neighbour's thread."""

    def __init__(self, lane: Lane, first: Request) -> None:
        self.accounts: Mapping[Account, float] = {first.sampling.account: 1}
        self._lane = lane
        self._first = first
        self._abandoned = first.sampling.abandoned
        self._unanswered = {first}
        self._paused: deque[Cohort] = deque()  # those that hold no KV cache
        self._running: list[Cohort] = []
        self._weights: FrozenWeights | None = None
        self._reservation: Reservation | None = None
        self._error: Exception | None = None
        self._version = self._changes = 0
        self._prefill_seconds = self._decoding_seconds = 0.0  # since it last took room for its KV caches
        self._decoding_owed = 0.0  # the seconds until another cohort may begin

    def finish(self) -> None:
        """Sample until every request that the run has taken has its answers."""
        lane = self._lane
        if self._abandoned.is_set():
            raise AbandonedError
        with lane.adapter.in_memory(self._abandoned):
            try:
                with lane.adapter.weights_lock:
                    state = lane.adapter.state
                    self._version = state.version
                    self._changes = state.changes
                    self._weights = FrozenWeights(lane.model, state.weights)
                self._form_cohorts([self._first], lane.model.hardware.sampling_tokens)
                while self._paused:
                    self._sample_while_there_is_room()
            finally:
                self._paused.clear()
                self._weights = None

    def fail(self, error: Exception) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold the run's tensors
        for request in self._unanswered:
            request.sampling.end(error)

    def is_over(self) -> bool:
        if self._error or not self._running:
            return True
        was_worth_prefilling = self._decoding_seconds > HOLD_FOR_PREFILLS * self._prefill_seconds
        return was_worth_prefilling and bool(self._reservation and self._reservation.is_wanted())

    def next_step(self, others: Sequence["Run"]) -> Mapping["Run", float]:
        if self._prefills_left:
            return {self: 1}
        rows = {self: self._rows}
        for other in others:
            if self._may_share_with(other) and sum(rows.values()) + other._rows <= MAX_SAMPLED_ROWS:
                if not other._prefills_left:
                    rows[other] = other._rows
                elif other._prefills_left <= SHORT_PREFILL:
                    return {other: 1}
        return rows

    def take_step(self, members: Sequence["Run"]) -> None:
        is_prefill = bool(members[0]._prefills_left)
        started = time.monotonic()
        advance([cohort.batch for member in members for cohort in member._next_cohorts()])
        if torch.cuda.is_initialized():
            # A prefill reads nothing back. Its kernels would otherwise run in the next tenant's turn, at its cost.
            torch.cuda.current_stream().synchronize()
        seconds = time.monotonic() - started
        for member in members:
            try:
                member._count(seconds, is_prefill)
                member._hand_back()
                member._admit()
            except Exception as error:  # it is raised on the member's own thread
                member._error = error

    def _sample_while_there_is_room(self) -> None:
        with self._lane.room.holding(self._paused[0].batch.decoder.cache_tokens, self._abandoned) as self._reservation:
            self._prefill_seconds = self._decoding_seconds = self._decoding_owed = 0
            self._running.append(self._paused.popleft())
            self._update_accounts()
            try:
                self._lane.adapter.take_steps(self, self._abandoned)
                if self._error:
                    raise self._error
            finally:
                while self._running:
                    self._paused.appendleft(self._running.pop())
                    self._paused[0].batch.drop_cache()

    def _next_cohorts(self) -> list[Cohort]:
        """Return the cohorts that the next step is for: the newest while it is being prefilled, and otherwise all."""
        return self._running[-1:] if self._prefills_left else self._running

    def _count(self, seconds: float, is_prefill: bool) -> None:
        if is_prefill:
            self._prefill_seconds += seconds
            self._decoding_owed += DECODE_FOR_PREFILLS * seconds
        else:
            self._decoding_seconds += seconds
            self._decoding_owed = max(0, self._decoding_owed - seconds)

    def _hand_back(self) -> None:
        for cohort in list(self._running):
            for request in cohort.hand_back(self._version):
                self._unanswered.remove(request)
                request.sampling.end(None)
            if cohort.batch.is_done:
                cohort.batch.drop_cache()
                self._running.remove(cohort)
                self._reserve(self._running)

    def _admit(self) -> None:
        """Begin one more cohort, if it is time for one and there is room for it."""
        assert self._reservation
        if not self._running:
            self._decoding_owed = 0
        if self._first.may_merge and self._may_begin_a_cohort():
            if not self._paused and not self._lane.adapter.is_room_wanted():
                self._form_cohorts([], self._reservation.spare_tokens())
            has_rows = self._paused and self._rows + self._paused[0].batch.rows <= MAX_SAMPLED_ROWS
            if has_rows and self._reserve([*self._running, self._paused[0]]):
                self._running.append(self._paused.popleft())
        self._update_accounts()

    def _may_begin_a_cohort(self) -> bool:
        if not self._running:
            return True
        newest = self._running[-1].batch
        is_due = not self._decoding_owed and not self._prefills_left
        return is_due and len(self._running) < MAX_COHORTS and newest.can_join(newest)

    def _form_cohorts(self, requests: list[Request], cache_tokens: int) -> None:
        """Make cohorts of these requests, and of those in the queue that fit beside them in `cache_tokens`."""
        assert self._weights
        rows = [row for request in requests for row in request.sampling.rows]
        count = len(rows)
        longest_prompt = max((len(row.prompt.token_ids) for row in rows), default=0)
        longest_answer = max((row.max_tokens for row in rows), default=0)
        most_rows = MAX_SAMPLED_ROWS - self._rows

        def fits(request: Request) -> bool:
            nonlocal count, longest_prompt, longest_answer
            for row in request.sampling.rows:
                count += 1
                longest_prompt = max(longest_prompt, len(row.prompt.token_ids))
                longest_answer = max(longest_answer, row.max_tokens)
            return count <= most_rows and count * (longest_prompt + longest_answer) <= cache_tokens

        requests = requests + self._lane.take(lambda request: self._may_take(request) and fits(request))
        if requests:
            self._unanswered.update(requests)
            self._paused += cohorts_of(self._lane.model, self._weights, requests)

    def _may_take(self, request: Request) -> bool:
        """Return whether a request may join this run. One that arrived after an update must see that update."""
        first = self._first
        return (
            first.may_merge
            and request.may_merge
            and request.sampling.request.temperature == first.sampling.request.temperature
            and request.sampling.abandoned is self._abandoned
            and self._lane.adapter.state.changes == self._changes
        )

    def _reserve(self, cohorts: Sequence[Cohort]) -> bool:
        assert self._reservation
        return self._reservation.resize(sum(cohort.batch.decoder.cache_tokens for cohort in cohorts))

    def _update_accounts(self) -> None:
        if self._running:
            self.accounts = sum((cohort.accounts for cohort in self._next_cohorts()), Counter[Account]())

    @property
    def _rows(self) -> int:
        return sum(cohort.batch.rows for cohort in self._running)

    @property
    def _prefills_left(self) -> int:
        return self._running[-1].batch.decoder.prefills_left if self._running else 0

    @property
    def _row_tokens(self) -> float:
        tokens = sum(cohort.batch.decoder.cache_tokens for cohort in self._running)
        return max(tokens / sum(cohort.size for cohort in self._running), SHORT_ROW_TOKENS)

    def _may_share_with(self, other: "Run") -> bool:
        """Return whether one pass may serve both. It is paid for by the row, so their rows must cost about the same."""
        shorter, longer = sorted([self._row_tokens, other._row_tokens])
        return longer <= 2 * shorter and other._running[0].batch.can_join(self._running[0].batch)
