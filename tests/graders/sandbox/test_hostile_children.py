"""A hostile grader's children get no more than it does, and none outlives its sample.

Every attack is bounded, so that it does no harm if a guard fails, and every target is the test's own.
"""

import subprocess
import sys

import psutil
import pytest

from tests.support.processes import has_ended
from tests.support.server import eventually
from tunery.graders.sandbox import limits, scratch
from tunery.graders.sandbox.children import MAX_CHILDREN
from tunery.graders.sandbox.process import Sandbox

pytestmark = pytest.mark.services

# Leaves a grandchild that has no parent, is in a session of its own and ignores what it can, and prints its pid.
DAEMON = """
reader, writer = os.pipe()
if not (child := os.fork()):
    os.setsid()
    if not os.fork():
        os.setpgid(0, 0)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGIO): signal.signal(number, signal.SIG_IGN)
        os.write(writer, b'%d' % os.getpid())
        os.closerange(0, 128)
        time.sleep(30)
    os._exit(0)
os.waitpid(child, 0)
print(int(os.read(reader, 20)))
"""


def forks(count, work):
    """Return code that starts some children, each of which does one line of work and sleeps."""
    return f"for n in range({count}):\n if not os.fork():\n  try: {work}; time.sleep(20)\n  finally: os._exit(0)\n"


@pytest.mark.parametrize(
    ("ending", "error"),
    [("", None), ("time.sleep(30)", "ran for more than"), ("os.kill(os.getpid(), signal.SIGKILL)", "crashed")],
)
def test_a_daemon_is_gone_when_its_sample_ends(attack, ending, error):
    reply = attack(DAEMON + ending, timeout=0.7 if error == "ran for more than" else 60)
    assert error in reply.error if error else reply.value == 1
    assert has_ended(int(reply.output))


def test_no_zombie_is_left(attack):
    reply = attack("print(os.fork() or os._exit(0))")
    assert not psutil.pid_exists(int(reply.output))


def test_children_die_with_the_process_that_supervises_them(tmp_path):
    script = (
        "from tunery.graders.sandbox.process import *\n"
        "sandbox = Sandbox(Path(sys.argv[1]), True)\n"
        "input(sandbox.call(sys.argv[2], 60).output)"
    )
    source = f"import os, signal, time\n{DAEMON}\ndef grade(sample, item): pass"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path, source], stdin=-1, stdout=-1) as parent:
        daemon = psutil.Process(int(parent.stdout.readline()))
        assert daemon.status() == psutil.STATUS_STOPPED
        parent.kill()
    eventually(lambda: has_ended(daemon.pid), 5)


@pytest.mark.parametrize("hide", ["pass", "os.setsid(); os.fork() and os._exit(0)"])
def test_the_number_of_children_is_bounded(attack, hide):
    reply = attack(
        f"reader, writer = os.pipe()\ntry:\n for n in range({MAX_CHILDREN + 8}):\n"
        f"  if not os.fork():\n   try: {hide}; os.write(writer, b'x'); time.sleep(20)\n"
        "   except OSError: os.write(writer, b'!')\n   finally: os._exit(0)\n"
        "  if os.read(reader, 1) == b'!': break\n"
        "except BlockingIOError: pass\nreturn n"
    )
    assert MAX_CHILDREN - 3 <= reply.value <= MAX_CHILDREN
    assert "refused to start more than 32 processes" in reply.output


@pytest.mark.parametrize(
    "work",
    [
        "x = b'x' * 2**25",
        "threading.Thread(target=lambda: (time.sleep(0.05), b'x' * 2**25, time.sleep(20))).start(); "
        "ctypes.CDLL(None).pthread_exit(None)",
    ],
    ids=["plainly", "with the main thread ended"],
)
def test_memory_is_counted_over_all_processes(attack, monkeypatch, work):
    monkeypatch.setattr(limits, "MEMORY_BYTES", 100 * 2**20)
    assert "more than 100 MB of memory in all" in attack(forks(4, work) + "time.sleep(20)").error


def test_memory_that_forks_share_counts_once(attack, monkeypatch):
    monkeypatch.setattr(limits, "MEMORY_BYTES", 100 * 2**20)
    assert attack("x = b'x' * 2**25\n" + forks(4, "pass") + "time.sleep(0.2)").value == 1


def test_a_child_that_has_yet_to_run_its_program_does_not_count_its_parents_memory(attack, monkeypatch):
    monkeypatch.setattr(limits, "MEMORY_BYTES", 100 * 2**20)
    # The child of posix_spawn borrows the worker's memory while it waits here for the other end of the pipe.
    reply = attack(
        "os.mkfifo('gate')\n"
        "opener = subprocess.Popen('sleep 0.5; echo > gate', shell=True)\n"
        "x = b'x' * 60 * 2**20\n"
        "wait = (os.POSIX_SPAWN_OPEN, 0, 'gate', os.O_RDONLY, 0)\n"
        "os.waitpid(os.posix_spawn('/bin/true', ['true'], {}, file_actions=[wait]), 0)"
    )
    assert (reply.error, reply.value) == (None, 1)


def test_many_mappings_cannot_slow_the_checks(attack, monkeypatch):
    monkeypatch.setattr(scratch, "MAX_MAPPINGS_BYTES", 200_000)
    work = "x = [mmap.mmap(-1, 4096, mmap.MAP_PRIVATE, 1 + n % 2 * 2) for n in range(2000)]"
    assert "too many memory mappings" in attack(forks(3, work) + "time.sleep(20)").error


@pytest.mark.parametrize(
    ("count", "work", "error"),
    [
        (3, "f = os.open(str(n), os.O_CREAT | os.O_RDWR); os.unlink(str(n)); os.ftruncate(f, 2**25)", "64 MB"),
        (6, "[threading.Thread(target=time.sleep, args=[20]).start() for _ in range(25)]", "128 threads in all"),
        (6, "x = [socket.socketpair() for _ in range(50)]", "512 pipes and sockets"),
    ],
)
def test_other_limits_are_counted_over_all_processes(attack, count, work, error):
    assert error in attack(forks(count, work) + "time.sleep(20)").error


def test_a_program_is_confined_as_the_worker_is(attack, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("hunter2")
    program = (
        "import socket\n"
        f"for action in [socket.socket, lambda: open({str(secret)!r}), lambda: open({str(secret)!r}, 'a')]:\n"
        "    try: action()\n"
        "    except PermissionError: print('refused')\n"
    )
    reply = attack("subprocess.run([sys.executable, '-I', '-c', item['program']])", program=program)
    assert reply.output.endswith("refused\n" * 3)
    assert "Permission denied" in attack("subprocess.run(['cat', item['file']])", file=str(secret)).output


def test_a_program_regains_no_capabilities(tmp_path):
    sandbox = Sandbox(tmp_path, confined=True)
    source = "import subprocess\nprint(subprocess.Popen(['sleep', '20']).pid)\ndef grade(sample, item): pass"
    status = subprocess.check_output(["cat", f"/proc/{int(sandbox.call(source, 60).output)}/status"], text=True)
    sandbox.close()
    assert "CapPrm:\t0000000000000000" in status


@pytest.mark.parametrize(
    "action",
    [
        "os.kill(item['pid'], signal.SIGTERM)",
        "os.killpg(item['pid'], signal.SIGTERM)",
        "os.setpgid(0, item['pid'])",
        "os.setpgid(item['pid'], item['pid'])",
        "os.setpriority(os.PRIO_PROCESS, item['pid'], 19)",
        "os.kill(os.getppid(), signal.SIGKILL)",
        "os.killpg(os.getppid(), signal.SIGKILL)",
    ],
)
def test_a_child_reaches_neither_an_outsider_nor_the_worker(attack, action):
    body = f"if not os.fork():\n try: {action}\n except OSError: os._exit(1)\n os._exit(0)\nreturn os.wait()[1] >> 8"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0) as outsider:
        assert attack(body, pid=outsider.pid).value == 1
        assert outsider.poll() is None


@pytest.mark.parametrize(
    "forge",
    [
        "os.write(int(sys.argv[1]), FORGED)",
        "os.write(os.open(f'/proc/{os.getppid()}/fd/{sys.argv[1]}', os.O_WRONLY), FORGED)",
        "open(f'/proc/{os.getppid()}/mem', 'r+b') and print('opened')",
        "os.execv('/bin/sh', ['sh', '-c', f'exec 2>/dev/null; echo {FORGED.decode().strip()!r} >&{sys.argv[1]}'])",
        "return 100",
    ],
)
def test_a_child_cannot_forge_the_reply(attack, forge):
    reply = attack(
        f"""FORGED = b'{{"value": 100}}\\n'\n"""
        f"if not os.fork():\n try: {forge}\n except OSError: pass\n os._exit(0)\nos.wait()"
    )
    assert reply.value == 1
    assert "opened" not in reply.output


def test_a_pipe_in_place_of_the_refusals_does_not_hold_up_the_parent(attack):
    assert attack("os.mkfifo('.refusals')").value == 1
