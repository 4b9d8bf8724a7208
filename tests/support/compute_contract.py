"""What every compute backend must do. `connect` is a fixture, and each call of it stands for a new server."""

import uuid

import pytest

from tests.support.server import eventually
from tunery.core.compute.types import Workload
from tunery.schemas.models import HARDWARE_PROFILES


def workload(code, kind="train", **environment):
    return Workload(f"{kind}-{uuid.uuid4().hex[:8]}", ["-c", code], environment, HARDWARE_PROFILES["cpu"])


def reaches(compute, name, state):
    return eventually(lambda: (seen := compute.observe(name)).state == state and seen, 90, f"the state {state}")


class ComputeContract:
    @pytest.mark.parametrize("kind", ["train", "engine"])
    def test_a_new_server_adopts_a_workload_starts_no_twin_and_stops_it(self, connect, kind):
        first, second, sleeper = connect(), connect(), workload("import time; time.sleep(300)", kind)
        assert first.observe(sleeper.name).state == "absent"
        host = first.start(sleeper)
        second.start(sleeper)
        assert reaches(second, sleeper.name, "running").host or host
        assert second.names() == {sleeper.name}
        second.stop(sleeper.name)
        second.stop(sleeper.name)
        assert reaches(second, sleeper.name, "absent") and first.names() == set()

    @pytest.mark.parametrize("kind", ["train", "engine"])
    def test_a_workload_gets_its_own_variables_and_none_of_the_servers_secrets(self, connect, monkeypatch, kind):
        for name in ("TUNERY_ADMIN_KEY", "TUNERY_DATABASE_URL", "AWS_SECRET_ACCESS_KEY", "STRIPE_API_KEY"):
            monkeypatch.setenv(name, "secret")
        code = "import os; e = os.environ; exit(e['OWN'] + str('secret' in e.values()))"
        (compute := connect()).start(teller := workload(code, kind, OWN="leak="))
        assert reaches(compute, teller.name, "exited").detail == "it exited: leak=False"
        compute.stop(teller.name)
