"""Workloads that are forked from a process with their libraries loaded behave as those started afresh do."""

import os
from functools import partial

import psutil
import pytest

from tests.support.compute_contract import reaches
from tunery.core.compute import local
from tunery.core.compute.fork_client import ForkServer
from tunery.core.compute.local import LocalCompute
from tunery.core.compute.types import Workload
from tunery.schemas.models import HARDWARE_PROFILES

SLEEP = "import time; time.sleep(60)"


@pytest.fixture
def compute(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "ForkServer", partial(ForkServer, modules=["colorsys"]))
    yield (compute := LocalCompute(tmp_path, forks=True))
    compute.close()


def start(compute, name, code, profile="cpu", **environment):
    """`timeit` is a module that runs the code that it is given."""
    compute.start(Workload(name, ["-m", "timeit", "-n1", "-r1", code], environment, HARDWARE_PROFILES[profile]))


def process_of(name):
    (found,) = (each for each in psutil.process_iter(["cmdline"]) if f"workload={name}" in (each.info["cmdline"] or []))
    return found


def test_each_has_the_libraries_its_own_folder_and_only_its_own_variables(compute, monkeypatch):
    monkeypatch.setenv("TUNERY_ADMIN_KEY", "secret")
    seen = [
        "os.getcwd().split('/')[-2]",
        "'colorsys' in sys.modules",
        "[each for each in os.environ.values() if 'secret' in each]",
        "'secret' in open(f'/proc/{os.getppid()}/environ').read()",
    ]
    code = f"import os, sys; print({', '.join(seen)}, flush=True)"
    for name in "ab":
        start(compute, name, f"{code}; os._exit(0)", **{name: f"secret of {name}"})
    for name in "ab":
        assert reaches(compute, name, "exited").detail == f"it exited: {name} True ['secret of {name}'] False"


@pytest.mark.parametrize("name", local.DEFAULTS)
def test_the_operators_variable_replaces_a_default(compute, monkeypatch, name):
    monkeypatch.setenv(name, "7")
    start(compute, "a", f"import os; print(os.environ['{name}'], flush=True); os._exit(0)")
    assert reaches(compute, "a", "exited").detail == "it exited: 7"


def test_a_gpu_workload_is_not_forked(compute):
    start(compute, "a", "import os, sys; print('colorsys' in sys.modules, flush=True); os._exit(0)", "gpu")
    assert reaches(compute, "a", "exited").detail == "it exited: False"


def test_a_killed_one_says_so_and_a_new_server_adopts_and_stops_another(compute, tmp_path):
    for name in ("killed", "adopted"):
        start(compute, name, SLEEP)
        reaches(compute, name, "running")
    process_of("killed").kill()
    assert "signal 9" in reaches(compute, "killed", "exited").detail
    adopted, later = process_of("adopted"), LocalCompute(tmp_path)
    assert later.observe("adopted").state == "running"
    later.stop("adopted")
    assert adopted.status() == psutil.STATUS_ZOMBIE


def test_workloads_outlive_the_fork_server_and_the_next_gets_a_new_one(compute):
    start(compute, "first", SLEEP)
    reaches(compute, "first", "running")
    (fork_server := process_of("first").parent()).kill()
    os.waitid(os.P_PID, fork_server.pid, os.WEXITED | os.WNOWAIT)  # it shows as a zombie before all its threads end
    start(compute, "second", SLEEP)
    reaches(compute, "second", "running")
    assert (
        compute.observe("first").state == "running"
        and "tunery.runner.fork_server" in process_of("second").parent().cmdline()
    )


def test_one_that_is_stopped_while_the_libraries_load_never_starts(compute):
    for name in ("stopped", "kept"):
        start(compute, name, SLEEP)
    assert compute.observe("stopped").state == "pending"
    compute.stop("stopped")
    reaches(compute, "kept", "running")
    assert compute.names() == {"kept"} and len(process_of("kept").parent().children()) == 1


def test_where_the_fork_server_fails_workloads_start_afresh(compute, monkeypatch):
    monkeypatch.setattr(local, "ForkServer", partial(ForkServer, modules=["absent"]))
    start(compute, "a", SLEEP)
    reaches(compute, "a", "running")
    assert process_of("a").parent() == psutil.Process()
