"""Starts a cluster through the Dask Kubernetes operator.

`options` go to `KubeCluster`, but for `manifest`, which names a YAML file.
The manifest holds a DaskCluster, whose workers are the first group, and for a mixed cluster a DaskWorkerGroup.
"""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import yaml
from dask_kubernetes.operator import KubeCluster
from distributed import Client

from cascade_dask.errors import InputError, wrap_errors
from cascade_dask.executor.clusters.description import Description
from cascade_dask.executor.clusters.managed import ManagedCluster


def specs(description: Description) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The cluster under a name of its own, so that runs share none, and the GPU workers; both with no replicas."""
    if "manifest" not in description.options or any(group.options for group in description.groups.values()):
        raise InputError(f"{description.file} needs options.manifest, and its groups take only a count")
    file = description.file.parent / description.options["manifest"]
    with wrap_errors(f"the manifest {file} cannot be read"):
        found = {item["kind"]: item for item in yaml.safe_load_all(file.read_bytes()) if item}
        cluster = found["DaskCluster"]
        name = f"{cluster['metadata']['name']}-{uuid.uuid4().hex[:6]}"
        cluster["metadata"]["name"] = name
        cluster["spec"]["scheduler"]["service"]["selector"]["dask.org/cluster-name"] = name
        cluster["spec"]["worker"]["replicas"] = 0
        if len(description.groups) == 1:
            return cluster, None
        return cluster, found["DaskWorkerGroup"]["spec"]["worker"] | {"replicas": 0}


@contextmanager
def start(description: Description) -> Iterator[ManagedCluster]:
    """A cluster with no workers yet, which ends with the context."""
    spec, gpu_workers = specs(description)
    options = {"quiet": True} | {key: value for key, value in description.options.items() if key != "manifest"}
    with ExitStack() as stack:
        with wrap_errors(f"Kubernetes did not start the cluster of {description.file}"):
            cluster = stack.enter_context(KubeCluster(custom_cluster_spec=spec, shutdown_on_close=True, **options))
            if gpu_workers:
                cluster.add_worker_group("gpu", custom_spec=gpu_workers)
            client = stack.enter_context(Client(cluster, set_as_default=False))

        def scale(group: str, count: int) -> None:
            cluster.scale(count, worker_group="gpu" if gpu_workers and group == "gpu" else "default")

        yield ManagedCluster(client, description.groups, scale)
