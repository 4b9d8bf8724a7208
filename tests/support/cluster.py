"""A real Kubernetes cluster, and the volumes by which its pods run this Python."""

import ctypes
import json
import os
import site
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import tunery

ROOT = Path(__file__).parents[2]
NAMESPACE, IMAGE = "tunery", "local/box:1"
NODE_IP = "192.0.2.1"  # in the cluster's own network, which reaches nothing outside
HELM = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "tunery-dev/kubernetes/bin/helm")
_NETWORK_NAMESPACE = 0x40000000


def kubectl(*arguments, given=None):
    command = ["kubectl", "--namespace", NAMESPACE, *arguments]
    done = subprocess.run(command, input=given and json.dumps(given), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def objects(kind, selector=""):
    return json.loads(kubectl("get", kind, f"--selector={selector}", "--output=json"))["items"]


def evict(pod):
    """Evict a pod, as draining its node would."""
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    kubectl("create", "--raw", f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction", "--filename=-", given=eviction)


def set_gpus(count):
    """Give the node this many GPUs, with no device behind them."""
    status = {"capacity": {"nvidia.com/gpu": str(count)}}
    kubectl("patch", "node", "node", "--subresource=status", "--patch", json.dumps({"status": status}))


def claim(name, path):
    """`restricted` forbids hostPath in a pod, but not in a volume that it claims."""
    size, shared = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    specs = {
        "PersistentVolume": {**shared, "capacity": size, "hostPath": {"path": str(path)}},
        "PersistentVolumeClaim": {**shared, "resources": {"requests": size}, "volumeName": name},
    }
    for kind, spec in specs.items():
        kubectl(
            "apply", "--filename=-", given={"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        )


def python_volumes(*more):
    """The volumes, and their mounts."""
    paths = {Path(each) for each in ("/usr", sys.prefix, sys.base_prefix, Path(tunery.__file__).parents[1], *more)}
    paths |= {path for each in site.getsitepackages() if (path := Path(each)).exists()}
    outermost = sorted(path for path in paths if not any(path.is_relative_to(other) for other in paths - {path}))
    names = {f"python-{at}": path for at, path in enumerate(outermost)}
    for name, path in names.items():
        claim(name, path)
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name, "readOnly": True}} for name in names]
    return volumes, [{"name": name, "mountPath": str(path), "readOnly": True} for name, path in names.items()]


@contextmanager
def joined(folder):
    """Starts a cluster, and moves this thread, with all that it starts, into its network. Yields the node's address."""
    report = 'echo "$KUBECONFIG $NODE_IP $PATH"; read -r _'
    with (folder / "log").open("w") as log:
        command = [ROOT / "infra/with-cluster", "bash", "-c", report]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
    with process, pytest.MonkeyPatch.context() as patch, Path("/proc/thread-self/ns/net").open() as home:
        line = process.stdout.readline()
        assert line, (folder / "log").read_text()
        config, address, path = line.strip().split(" ", 2)
        patch.setenv("KUBECONFIG", config)
        patch.setenv("PATH", path)
        (inside,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        with Path(f"/proc/{inside}/ns/net").open() as network:
            _enter(network)
        try:
            kubectl("create", "namespace", NAMESPACE)
            kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
            (models := folder / "models").mkdir()
            models.chmod(0o777)
            claim("models", models)
            yield address
        finally:
            _enter(home)


def _enter(namespace):
    assert not ctypes.CDLL(None).setns(namespace.fileno(), _NETWORK_NAMESPACE)
