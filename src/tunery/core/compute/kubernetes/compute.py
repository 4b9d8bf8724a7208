"""The compute seam on Kubernetes. It keeps no state that matters, so any number of servers can share a cluster."""

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from tunery.core.compute.kubernetes import manifests, statuses
from tunery.core.compute.kubernetes.config import Cluster
from tunery.core.compute.kubernetes.statuses import Object
from tunery.core.compute.types import Observation, Workload
from tunery.core.errors import OutageError
from tunery.schemas.models import HardwareProfile

# One listing of all pods serves every observation for this long.
LISTING_SECONDS = 1.0
REQUEST_SECONDS = 10


class KubernetesCompute:
    workloads_download = False

    def __init__(self, cluster: Cluster, deadline_seconds: float) -> None:
        """The deadline ends a Job that has outlived every server."""
        self._cluster = cluster
        self._deadline = int(deadline_seconds)
        self._ours = f"{manifests.INSTALLATION}={cluster.installation}"
        self._lock = threading.Lock()
        self._listed: tuple[float, dict[str, list[Object]]] = (-LISTING_SECONDS, {})

    @cached_property
    def _api(self) -> client.ApiClient:
        """Made on first use, because a gateway has no rights in the cluster and never needs any."""
        configuration = client.Configuration()
        try:
            if path := os.environ.get("KUBECONFIG"):
                config.load_kube_config(path, client_configuration=configuration)
            else:
                config.load_incluster_config(configuration)
        except config.ConfigException as error:
            raise OutageError(f"The cluster cannot be reached ({error}). Run in a pod, or set KUBECONFIG.") from None
        return client.ApiClient(configuration)

    def refusal(self, hardware: HardwareProfile) -> str | None:
        name = manifests.placement_name(hardware)
        return None if name in self._cluster.placements else f"this cluster has no placement called {name}"

    def start(self, workload: Workload) -> None:
        if cache := manifests.compile_cache(self._cluster, workload):
            try:
                cache.mkdir(parents=True, exist_ok=True)  # the kubelet would make it for root
            except OSError as error:
                raise OutageError(f"The model cache's volume cannot be written: {error}") from None
        self._call(
            self._method("create", workload.name),
            fine=409,
            body=manifests.manifest(self._cluster, workload, self._deadline),
        )

    def observe(self, name: str) -> Observation:
        pods = self._pods().get(name, [])
        if (seen := statuses.of_pods(pods)) and seen.state in ("running", "stopping"):
            return seen
        if not (owner := self._call(self._method("read", name), fine=404, name=name)):
            return Observation("absent")
        by_owner = statuses.of_owner(owner, bool(pods))
        if by_owner.state == "preempted" and not pods:  # the listing may be older than the pod's whole life
            seen = statuses.of_pods(self._pods(fresh=True).get(name, []))
        return by_owner if by_owner.code in ("timeout", "queued") or not seen else seen

    def names(self) -> set[str]:
        """The doctor's workloads are left out, or a server would stop them as orphans."""
        selector = f"{self._ours},{manifests.KIND}!={manifests.EXAMINATION}"
        listings = (self._call(self._method("list", kind), label_selector=selector) for kind in ("engine", "train"))
        return {item["metadata"]["name"] for listing in listings for item in listing["items"]}

    def stop(self, name: str) -> None:
        """Without a policy, a Job's pods would run on."""
        self._call(self._method("delete", name), fine=404, name=name, propagation_policy="Background")

    def close(self) -> None:
        """Workloads go on, for another server or the next."""

    def check(self, workload: Workload) -> None:
        """Have the cluster check a workload as if it were started."""
        body = manifests.manifest(self._cluster, workload, self._deadline)
        self._call(self._method("create", workload.name), body=body, dry_run="All")

    def _pods(self, fresh: bool = False) -> dict[str, list[Object]]:
        with self._lock:
            if fresh or time.monotonic() - self._listed[0] >= LISTING_SECONDS:
                pods = defaultdict(list)
                for pod in self._call(client.CoreV1Api(self._api).list_namespaced_pod, label_selector=self._ours)[
                    "items"
                ]:
                    pods[pod["metadata"]["labels"][manifests.WORKLOAD]].append(pod)
                self._listed = time.monotonic(), pods
            return self._listed[1]

    def _method(self, verb: str, name: str) -> Any:
        api, kind = (client.AppsV1Api, "deployment") if name.startswith("engine") else (client.BatchV1Api, "job")
        return getattr(api(self._api), f"{verb}_namespaced_{kind}")

    def _call(self, method: Callable[..., Any], fine: int = 0, **arguments: object) -> Object:
        """Plain JSON, which is many times quicker to read than the client's models. `fine` gives an empty object."""
        try:
            response = method(
                namespace=self._cluster.namespace, _preload_content=False, _request_timeout=REQUEST_SECONDS, **arguments
            )
            status, body = response.status, response.data
        except client.ApiException as error:
            status, body = error.status, error.body or error.reason
        except HTTPError as error:
            raise OutageError(f"The cluster cannot be reached: {error}") from None
        if status == fine != 0:
            return {}
        if not 200 <= status < 300:
            raise OutageError(f"The cluster answered {status}: {body!s:.1000}")
        found: Object = json.loads(body)
        return found
