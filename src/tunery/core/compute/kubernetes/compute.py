"""`Compute` on Kubernetes. All lasting state is in the cluster, so any number of servers can share one."""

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

from tunery.core.compute.kubernetes import groups, manifests, statuses
from tunery.core.compute.kubernetes.config import Cluster
from tunery.core.compute.kubernetes.statuses import Object
from tunery.core.compute.types import Observation, Workload
from tunery.core.errors import OutageError
from tunery.schemas.models import HardwareProfile

# The list of all pods is cached for this long, and shared by every call to `observe`.
LISTING_SECONDS = 1.0
REQUEST_SECONDS = 10


class KubernetesCompute:
    workloads_download = False

    def __init__(self, cluster: Cluster, deadline_seconds: float) -> None:
        """Kubernetes ends a Job after `deadline_seconds`, in case no server is left to stop it."""
        self._cluster = cluster
        self._deadline = int(deadline_seconds)
        self._selector = f"{manifests.INSTALLATION}={cluster.installation}"
        self._lock = threading.Lock()
        self._listed_at = -LISTING_SECONDS
        self._listed_pods: dict[str, list[Object]] = {}

    @cached_property
    def _api(self) -> client.ApiClient:
        """The API client. It is made on first use, because a server for inference alone has no cluster rights."""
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
                cache.mkdir(parents=True, exist_ok=True)  # the kubelet would create the folder owned by root
            except OSError as error:
                raise OutageError(f"The model cache's volume cannot be written: {error}") from None
        name = workload.name
        body = manifests.manifest(self._cluster, workload, self._deadline)
        created = self._call(self._method("create", name), ignore_status=409, body=body)
        if manifests.is_group(workload):  # each step is safe to repeat, so a start that was cut short is finished
            job = created or self._call(self._method("read", name), name=name)
            self._create_policy(job)
            if not groups.is_kueues(job):
                self._call(self._method("patch", name), name=name, body=groups.RESUME)

    def observe(self, name: str) -> Observation:
        pods = self._pods().get(name, [])
        is_group = bool(pods) and manifests.NODES in pods[0]["metadata"]["labels"]
        by_pods = groups.of_whole(pods) if is_group else statuses.of_pods(pods)
        if by_pods and by_pods.state in ("running", "stopping"):
            return by_pods
        owner = self._call(self._method("read", name), ignore_status=404, name=name)  # the Job or the Deployment
        if not owner:
            return Observation("absent")
        if manifests.NODES in owner["metadata"]["labels"]:
            return self._observe_group(owner)
        by_owner = statuses.of_owner(owner, bool(pods))
        if by_owner.state == "preempted" and not pods:  # the pod may have started and ended since the last listing
            by_pods = statuses.of_pods(self._pods(fresh=True).get(name, []))
        if by_owner.code in ("timeout", "queued"):  # the Job's deadline or suspension explains whatever its pods show
            return by_owner
        return by_pods or by_owner

    def names(self) -> set[str]:
        """Return our workloads' names, except those of `tunery doctor`, which a server would stop as orphans."""
        selector = f"{self._selector},{manifests.KIND}!={manifests.DOCTOR_KIND}"
        listings = (self._call(self._method("list", kind), label_selector=selector) for kind in ("engine", "train"))
        return {item["metadata"]["name"] for listing in listings for item in listing["items"]}

    def stop(self, name: str) -> None:
        """Delete the Job or Deployment. Without a propagation policy, a Job's pods would keep running."""
        self._call(self._method("delete", name), ignore_status=404, name=name, propagation_policy="Background")

    def close(self) -> None:
        """Leave the workloads running, for another server to take over."""

    def check(self, workload: Workload) -> None:
        """Have the cluster validate a workload, and the server's rights to run it, with a dry run."""
        name = workload.name
        created = self._dry_run(workload)
        if manifests.is_group(workload):
            self._create_policy(created, dry_run="All")
            self._call(self._method("patch", name), ignore_status=404, name=name, body=groups.RESUME, dry_run="All")

    def is_queued(self, workload: Workload) -> bool:
        """Return whether a queue, such as Kueue, would hold back the Job of a workload that has one pod."""
        return bool(self._dry_run(workload)["spec"].get("suspend"))

    def _dry_run(self, workload: Workload) -> Object:
        body = manifests.manifest(self._cluster, workload, self._deadline)
        return self._call(self._method("create", workload.name), body=body, dry_run="All")

    def _create_policy(self, job: Object, **options: str) -> None:
        if self._cluster.network_policies:
            body = manifests.network_policy(self._cluster, job["metadata"]["name"], job["metadata"]["uid"])
            create = client.NetworkingV1Api(self._api).create_namespaced_network_policy
            self._call(create, ignore_status=409, body=body, **options)

    def _observe_group(self, job: Object) -> Observation:
        """Return the state of a group whose pods do not all run. Suspend or resume it, if that is due."""
        name = job["metadata"]["name"]
        # If the Job says that a pod has ended, an older listing could make that pod seem lost.
        pods = self._pods(fresh=bool(groups.ended_nodes(job))).get(name, [])
        now = time.time()
        observed = groups.of_group(job, pods, now)
        if patch := groups.due_patch(job, pods, observed, now, self._cluster.gather_seconds):
            self._call(self._method("patch", name), ignore_status=404, name=name, body=patch)
        return observed

    def _pods(self, fresh: bool = False) -> dict[str, list[Object]]:
        """Return this installation's pods, by workload name."""
        with self._lock:
            if fresh or time.monotonic() - self._listed_at >= LISTING_SECONDS:
                pods = defaultdict(list)
                listing = self._call(client.CoreV1Api(self._api).list_namespaced_pod, label_selector=self._selector)
                for pod in listing["items"]:
                    pods[pod["metadata"]["labels"][manifests.WORKLOAD]].append(pod)
                self._listed_at = time.monotonic()
                self._listed_pods = pods
            return self._listed_pods

    def _method(self, verb: str, name: str) -> Any:
        """Return the client's method for `verb`, given a workload's name or just its kind.

        An engine is a Deployment, and any other workload is a Job.
        """
        api, kind = (client.AppsV1Api, "deployment") if name.startswith("engine") else (client.BatchV1Api, "job")
        return getattr(api(self._api), f"{verb}_namespaced_{kind}")

    def _call(self, method: Callable[..., Any], ignore_status: int = 0, **arguments: object) -> Object:
        """Call the cluster and return its reply, or an empty dict if the HTTP status is `ignore_status`.

        The reply is plain JSON, which is many times quicker to parse than the client's models.
        """
        try:
            response = method(
                namespace=self._cluster.namespace, _preload_content=False, _request_timeout=REQUEST_SECONDS, **arguments
            )
            status, body = response.status, response.data
        except client.ApiException as error:
            status, body = error.status, error.body or error.reason
        except HTTPError as error:
            raise OutageError(f"The cluster cannot be reached: {error}") from None
        if ignore_status and status == ignore_status:
            return {}
        if not 200 <= status < 300:
            raise OutageError(f"The cluster answered {status}: {body!s:.1000}")
        reply: Object = json.loads(body)
        return reply
