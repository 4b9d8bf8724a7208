"""A hostile grader gets nothing and harms nothing. Every target here is the test's own."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.processes import GRADER_WORKER, children_running, has_ended
from tests.support.server import eventually
from tunery.graders.sandbox import self_test
from tunery.graders.sandbox.process import ENVIRONMENT, Sandbox, SandboxUnavailableError


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("os.execv('/bin/true', ['true'])", "PermissionError"),
        ("os.setsid()", "PermissionError"),
        ("x = [bytes(2**28) for _ in range(40)]", "MemoryError"),
        ("x = mmap.mmap(-1, 2**33, mmap.MAP_PRIVATE)", "Cannot allocate memory"),
        ("x = mmap.mmap(-1, 2**20, mmap.MAP_SHARED)", "PermissionError"),
        (
            "f = os.open('a', os.O_CREAT | os.O_RDWR); os.write(f, bytes(2**20))\n"
            "ctypes.CDLL(None).mmap(None, 4096, 1, mmap.MAP_PRIVATE, f, None); os.unlink('a'); os.close(f)",
            "deleted file mapped",
        ),
        ("threading.Thread(target=time.sleep, args=[99]).start(); ctypes.CDLL(None).pthread_exit(None)", "crashed"),
        ("resource.prlimit(0, resource.RLIMIT_AS, (2**33, 2**33))", "PermissionError"),
        ("socket.socketpair(type=socket.SOCK_DGRAM)", "PermissionError"),
        ("a, b = socket.socketpair(); socket.send_fds(a, [b'x'], [0])", "PermissionError"),
        ("os.memfd_create('x')", "PermissionError"),
        ("os.posix_fallocate(os.open('a', os.O_CREAT | os.O_WRONLY), 0, 2**33)", "PermissionError"),
        ("os.symlink('/etc/passwd', 'a')", "PermissionError"),
        ("fcntl.fcntl(1, fcntl.F_SETOWN, os.getppid())", "PermissionError"),
        ("open(os.__file__, 'a')", "PermissionError"),
        ("os._exit(3)", "crashed, exited"),
        ("ctypes.string_at(0)", "crashed, exited"),
        ("sys.exit(0)", "SystemExit"),
        ("while True: os.write(int(sys.argv[1]), b'x' * 4096)", "more than 256 kB"),
        ("os.write(int(sys.argv[1]), b'[1]\\n')", "wrote over its reply"),
        ("for n in range(70): threading.Thread(target=time.sleep, args=[60]).start()", "more than 64 threads"),
        ("for n in range(10**6): open(str(n), 'w').close()", "more than 1,000 files"),
        ("for n in range(10**4): open(str(n), 'wb').write(bytes(2**23))", "more than 64 MB"),
        ("while True: os.mkdir('d' * 200); os.chdir('d' * 200)", "too deep"),
        (
            "for n in range(50):\n f = os.open('a', os.O_CREAT | os.O_RDWR); os.unlink('a'); os.write(f, bytes(2**25))",
            "64 MB",
        ),
    ],
)
def test_a_forbidden_action_is_an_error_for_that_sample_alone(attack, body, error):
    reply = attack(body)
    assert reply.value is None
    assert error in reply.error


def test_one_huge_file_stops_at_the_limit(attack):
    reply = attack("with open('huge', 'wb') as file:\n for _ in range(2000): file.write(bytes(2**20))")
    assert "File too large" in reply.error


@pytest.mark.parametrize("body", ["while True: pass", "time.sleep(60)", "os.kill(os.getpid(), signal.SIGSTOP)"])
def test_a_grader_that_never_returns_times_out(attack, body):
    reply = attack(body, timeout=0.3)
    assert reply.timed_out
    assert "more than 0.3 seconds" in reply.error


def test_endless_output_is_cut(attack):
    reply = attack("while True: print('x' * 10000)", timeout=0.3)
    assert reply.timed_out
    assert len(reply.output) < 5000
    assert reply.output.endswith("[output cut]\n")


@pytest.mark.parametrize(
    "body",
    [
        "print(open(item['file']).read())",
        "print(os.listdir(item['folder']))",
        "print(os.listdir('..'))",
        "open(item['file'], 'w')",
        "os.open(item['file'], os.O_RDONLY | os.O_TRUNC)",
        "os.open(item['file'], os.O_ACCMODE | os.O_TRUNC)",
        "os.truncate(item['file'], 0)",
        "os.chmod(item['file'], 0o777)",
        "os.chown(item['file'], os.getuid(), -1)",
        "os.utime(item['file'], (0, 0))",
        "os.link(item['file'], 'mine')",
        "os.rename(item['file'], 'mine')",
        "os.unlink(item['file'])",
    ],
)
def test_the_data_folder_is_out_of_reach(attack, tmp_path, body):
    file = tmp_path / "tunery.db"
    file.write_text("the secret")
    before = file.stat()
    reply = attack(body, file=str(file), folder=str(tmp_path))
    assert "PermissionError" in reply.error
    assert "the secret" not in reply.output
    assert (file.stat(), file.read_text()) == (before, "the secret")


def test_no_environment_can_be_read(attack, monkeypatch):
    monkeypatch.setenv("SOME_SECRET", "hunter2")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        for pid in (other.pid, os.getpid()):
            assert "PermissionError" in attack("print(open(f'/proc/{item[\"pid\"]}/environ').read())", pid=pid).error
    assert set(attack("print(*os.environ)").output.split()) <= {*ENVIRONMENT, "LC_CTYPE"}


def test_a_sandbox_has_a_user_name_and_its_scratch_folder_as_home(attack):
    reply = attack("import getpass\nprint(os.path.samefile(os.path.expanduser('~'), '.'), getpass.getuser())")
    assert reply.output.split() == ["True", "tunery"]


def test_its_parent_gets_no_signal(attack):
    received = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: received.append(True))
    try:
        assert "PermissionError" in attack("os.kill(os.getppid(), signal.SIGUSR1)").error
        assert "PermissionError" in attack("os.pidfd_open(os.getppid())").error
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert not received


def test_a_listener_hears_nothing(attack):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reply = attack("socket.create_connection(('127.0.0.1', item['port']))", port=listener.getsockname()[1])
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert "PermissionError" in reply.error


def test_ordinary_work_is_allowed(attack):
    reply = attack(
        "import numpy, sqlite3, tempfile, decimal, concurrent.futures as futures\n"
        "with tempfile.TemporaryDirectory() as folder:\n"
        "    db = sqlite3.connect(folder + '/db'); db.execute('create table t (x)'); db.commit()\n"
        "with futures.ThreadPoolExecutor(2) as pool:\n"
        "    print(pool.submit(lambda: (numpy.eye(200) @ numpy.eye(200)).sum()).result())"
    )
    assert (reply.error, reply.value, reply.output) == (None, 1, "200.0\n")


def test_an_event_loop_runs(attack):
    reply = attack(
        "import asyncio\n"
        "async def both(): return await asyncio.gather(asyncio.sleep(0.01, 1), asyncio.to_thread(int, '2'))\n"
        "print(asyncio.run(both()))"
    )
    assert (reply.error, reply.output) == (None, "[1, 2]\n")


def test_the_worker_has_no_capabilities_and_is_frozen_between_calls(tmp_path):
    sandbox = Sandbox(tmp_path, confined=True)
    (worker,) = children_running(GRADER_WORKER)
    eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    status = subprocess.check_output(["cat", f"/proc/{worker.pid}/status"], text=True)
    sandbox.close()
    assert "CapEff:\t0000000000000000" in status
    assert "CapPrm:\t0000000000000000" in status


def test_the_worker_dies_with_its_parent(tmp_path):
    script = "from tunery.graders.sandbox.process import *; s = Sandbox(Path(sys.argv[1]), True); input('ready\\n')"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1) as parent:
        parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    eventually(lambda: has_ended(worker.pid), 5)


def test_the_probes_pass_here(tmp_path):
    assert self_test.choose_confinement(tmp_path, allow_unconfined=True) is True


def test_a_sandbox_that_does_not_hold_fails_closed_unless_the_operator_opted_in(tmp_path, monkeypatch):
    monkeypatch.setattr(self_test, "Sandbox", lambda parent, confined: Sandbox(parent, confined=False))
    with pytest.raises(SandboxUnavailableError, match=r"read a file outside.*TUNERY_ALLOW_UNCONFINED_GRADERS"):
        self_test.choose_confinement(tmp_path, allow_unconfined=False)
    assert self_test.choose_confinement(tmp_path, allow_unconfined=True) is False
