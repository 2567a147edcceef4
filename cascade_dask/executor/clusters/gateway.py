"""Starts a cluster on Dask Gateway. `options` go to `Gateway`, and the group's to `new_cluster`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from dask_gateway import Gateway

from cascade_dask.errors import wrap_errors
from cascade_dask.executor.clusters.description import Description
from cascade_dask.executor.clusters.managed import ManagedCluster


@contextmanager
def start(description: Description) -> Iterator[ManagedCluster]:
    """A cluster with no workers yet, which ends with the context."""
    (group,) = description.groups.values()
    with ExitStack() as stack:
        with wrap_errors(f"the gateway of {description.file} did not start a cluster"):
            gateway = stack.enter_context(Gateway(**description.options))
            cluster = stack.enter_context(gateway.new_cluster(shutdown_on_close=True, **group.options))
            client = stack.enter_context(cluster.get_client(set_as_default=False))
        yield ManagedCluster(client, description.groups, lambda _, count: cluster.scale(count))
