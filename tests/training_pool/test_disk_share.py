"""A shared replica keeps each adapter's files within its share of the disk."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.small_disk import mounted
from tests.training_pool.test_operations import STEP, cross_entropy
from tunery.engine.model import load_model
from tunery.memory.budget import DoesNotFitError
from tunery.schemas.attempts import CHECKPOINT_FILES, DISK_VARIABLE
from tunery.schemas.pool_tickets import Ticket
from tunery.training_pool.disk_share import COPIES_ON_DISK, PUBLISHED_VERSIONS, disk_share
from tunery.training_pool.residency import MovedOut


def test_only_a_shared_replica_with_a_limit_on_its_disk_has_shares(monkeypatch):
    shared = SimpleNamespace(max_adapters=4, sole_job=None)
    assert disk_share(shared) is None
    monkeypatch.setenv(DISK_VARIABLE, "4000")
    assert disk_share(shared) == 900
    assert disk_share(SimpleNamespace(max_adapters=1, sole_job=object())) is None


def test_an_adapter_that_could_outgrow_its_share_is_refused_and_a_smaller_one_trains(start_replica, tiny_entry):
    replica = start_replica(load_model(tiny_entry), disk_share=500_000)
    with pytest.raises(DoesNotFitError, match="of disk") as refusal:
        replica.adapter("large", rank=32)
    assert refusal.value.param == "lora_rank"
    small = replica.adapter("small", rank=4)
    small.forward_backward(cross_entropy([1, 2]))
    assert small.optim_step(STEP).version == 1


def test_an_adapter_at_its_largest_leaves_room_in_its_share_for_vllms_copies(replica, tmp_path):
    first = replica.adapter("first", rank=64)
    first.save(tmp_path / "start", with_optimizer=False)
    client = replica.adapter("a", tmp_path / "start", rank=64, keeps_reference=True)
    client.forward_backward(cross_entropy([1, 2]))
    client.optim_step(STEP)
    client.forward_backward(cross_entropy([1, 2]))
    client.save(tmp_path / "saved")
    adapter = replica.adapters.caller(Ticket("a", "a")).adapter
    weights_bytes = sum(tensor.nbytes for tensor in adapter.state.weights.tensors)
    adapter.move_out()
    client._send_files(tmp_path / "saved", CHECKPOINT_FILES)
    on_disk = sum(path.stat().st_size for path in adapter.folder.rglob("*") if path.is_file())
    assert on_disk / weights_bytes == pytest.approx(COPIES_ON_DISK - PUBLISHED_VERSIONS, abs=0.1)


@pytest.mark.services
def test_a_move_out_that_does_not_fit_leaves_no_file_and_keeps_the_tensors(tmp_path):
    tensor = torch.ones(2**22)
    with mounted(tmp_path / "disk", megabytes=8) as disk:
        room = disk.free
        with pytest.raises(OSError, match="No space"):
            MovedOut([tensor], disk.folder / "moved-out")
        assert (disk.free, tensor.sum()) == (room, 2**22)
