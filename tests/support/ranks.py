"""Runs a check on the leader of a real learner, whose ranks are processes that talk over gloo."""

import multiprocessing
import os
import signal
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from tunery.learner.distributed import RankLostError, follow, join, load_on_rank
from tunery.schemas.pool_layouts import PoolLayout

REPLICATED = PoolLayout(per_node=2, learner_ranks=2)
SHARDED = PoolLayout(per_node=2, learner_ranks=2, ranks_per_copy=2)
TWO_BY_TWO = PoolLayout(per_node=4, learner_ranks=4, ranks_per_copy=2)
LONG = timedelta(minutes=10)  # a test that waited for it would fail by pytest's own time limit

# Ranks are forked from a process that has imported everything, and has never started OpenMP's threads.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "pytest", "tunery.learner.lora_state"])


def on_ranks(check, entry, layout, planned=None, prepare=None, load=load_on_rank, killed=()):
    """Return `check(model)` as run on rank 0, or fail with its exception. Each rank first calls `prepare(model, rank)`.

    Once the leader has ended, each follower must end with `RankLostError`, unless it is one of those `killed`.
    """
    reader, writer = processes.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        shared = (f"{folder}/store", check, entry, layout, planned, prepare, load)
        ranks = [
            processes.Process(target=_run_rank, args=(rank, None if rank else writer, *shared))
            for rank in range(layout.learner_ranks)
        ]
        try:
            for rank in ranks:
                rank.start()
            writer.close()
            failure, result = reader.recv()
            assert not failure, failure
            for index, rank in enumerate(ranks):
                rank.join()
                assert rank.exitcode == (-signal.SIGKILL if index in killed else 0)
            return result
        finally:
            for rank in ranks:
                if rank.pid:
                    rank.kill()
                    rank.join()


def _run_rank(rank, writer, store_path, check, entry, layout, planned, prepare, load):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    status = 0
    try:
        join(dist.FileStore(store_path), rank, layout.learner_ranks, "cpu", LONG)
        model = load(entry, planned, layout)
        if prepare:
            prepare(model, rank)
        if rank:
            follow(model)
        writer.send((None, check(model)))
    except BaseException as error:
        if not rank:
            writer.send((traceback.format_exc(), None))
        elif not isinstance(error, RankLostError):
            traceback.print_exc()
            status = 1
    os._exit(status)
