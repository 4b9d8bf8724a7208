"""Which exceptions and which exits of an engine are retried."""

import errno

import httpx
import httpx2
import jinja2
import pytest
import tokenizers
import torch

from tunery.engine.attempt import RefusedError
from tunery.engine.faults import loading_model, result_of
from tunery.engine.replica.engine_exits import explain_exit
from tunery.runner.trial.verdicts import FailedError, InconclusiveError, failing_as
from tunery.weights import hub_folder


def outcome(result):
    return "retry" if result is None else "crash" if result.crash else result.error.code


def caught(action):
    with pytest.raises(Exception) as raised:
        action()
    return raised.value


def raising(error, cause=None):
    def action():
        raise error from cause

    return action


def refusal(status, code=None, **reply):
    reply = reply or {"json": {"error": {"message": "No.", "type": "invalid_request_error", "code": code}}}
    request = httpx.Request("POST", "http://test/internal/attempts/train-1/checkpoints")
    return raising(RefusedError(httpx.Response(status, request=request, **reply)))


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (refusal(400), "workload_refused"),
        (refusal(413), "workload_refused"),
        (refusal(429), "retry"),
        (refusal(409, "data_damaged"), "retry"),
        (refusal(404, text="a proxy's page"), "crash"),
        (loading_model()(raising(ValueError("unknown model type"))), "base_model_failed"),
        (loading_model()(raising(RuntimeError("size mismatch"))), "base_model_failed"),
        (loading_model()(raising(OSError(errno.EIO, "the cache's disk"))), "retry"),
        (loading_model()(raising(ValueError("no files"), httpx.ConnectError("the Hub"))), "retry"),
        (loading_model()(raising(RuntimeError("DefaultCPUAllocator: can't allocate memory"))), "retry"),
        (loading_model()(raising(RuntimeError("No CUDA GPUs are available"))), "retry"),
        (loading_model()(lambda: tokenizers.Tokenizer.from_file("/")), "retry"),
        (loading_model()(lambda: tokenizers.Tokenizer.from_str("{}")), "base_model_failed"),
        (loading_model()(lambda: torch.UntypedStorage.from_file("/no-such-file", False, 8)), "retry"),
        (lambda: torch.save(torch.zeros(10**5), "/dev/full"), "retry"),
        (jinja2.Template("{{ 1 // 0 }}").render, "base_model_failed"),
        (raising(KeyError("memory")), "crash"),
        (raising(RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu")), "crash"),
        (raising(RuntimeError("CUDA error: uncorrectable ECC error encountered")), "retry"),
        (raising(MemoryError()), "retry"),
        (raising(httpx.ReadTimeout("the job's vLLM")), "retry"),
    ],
)
def test_an_exception_is_sorted_by_whether_it_will_recur(action, expected):
    assert outcome(result_of(caught(action))) == expected


@pytest.mark.parametrize(
    "error",
    [httpx2.RemoteProtocolError("peer closed connection"), RuntimeError("Data processing error: CAS service error")],
)
def test_a_download_that_breaks_off_is_retried(monkeypatch, error):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: raising(error)())
    assert outcome(result_of(caught(loading_model()(lambda: hub_folder("acme/model", None))))) == "retry"


def test_a_trial_blames_the_model_only_if_the_machine_is_not_at_fault():
    in_trial = failing_as("cannot be trained")
    assert type(caught(in_trial(lambda: torch.empty(2**50)))) is InconclusiveError
    assert type(caught(in_trial(lambda: torch.ones(2) @ torch.ones(3)))) is FailedError


def test_a_crash_is_known_by_its_place_and_not_by_its_message():
    first, second = (result_of(caught(raising(KeyError(key)))).crash for key in ("a", "b"))
    assert first.place == second.place != result_of(caught(lambda: {}["a"])).crash.place
    assert result_of(caught(raising(ValueError("\0\ud800" * 5000)))).model_dump_json()


LOGGED = "(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:9] "
FOLLOWS = "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above."


@pytest.mark.parametrize(
    ("status", "lines", "expected", "message"),
    [
        (1, [LOGGED + "ValueError: Foo does not support LoRA yet.", FOLLOWS], "engine_failed", "model: Foo does not"),
        (1, ["ValueError: Unknown quantization method", "CannotLoadError: Ours."], "engine_failed", "Ours."),
        (2, ["vllm: error: unrecognized arguments: --new"], "engine_failed", "arguments: --new"),
        (1, [LOGGED + "AttributeError: no attribute 'x'", FOLLOWS], "crash", "no attribute 'x'"),
        (1, [LOGGED + "ValueError: Free memory on device is less than desired", FOLLOWS], "retry", "Free memory"),
        (1, ["WARNING Foo does not support LoRA", "OSError: Address already in use"], "retry", "already in use"),
        (-9, ["KeyError: 1"], "retry", "status -9"),
        (1, [], "retry", "status 1"),
    ],
)
def test_an_engines_exit_is_sorted_by_what_it_printed(status, lines, expected, message):
    reason, result = explain_exit(status, lines)
    assert (outcome(result), message in reason) == (expected, True)
