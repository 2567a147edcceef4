"""Clusters that a run starts, scales and stops, as a TOML file describes them."""

import os
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec

from cascade_dask.errors import InputError
from cascade_dask.executor.clusters.description import read_description
from cascade_dask.executor.clusters.managed import ManagedCluster


def start_cluster(path: str | os.PathLike[str], wants_gpus: bool) -> AbstractContextManager[ManagedCluster]:
    """The cluster that the file at `path` describes. Unless it `wants_gpus`, a GPU group beside another is left out."""
    description = read_description(path)
    if not wants_gpus and "cpu" in description.groups:
        description.groups.pop("gpu", None)
    extra = description.kind if description.kind in ("gateway", "kubernetes") else "jobqueue"
    if find_spec(f"dask_{extra}") is None:
        raise InputError(f'a {description.kind} cluster needs dask-{extra}: pip install ".[{extra}]" in the source')
    started: AbstractContextManager[ManagedCluster] = import_module(f"{__name__}.{extra}").start(description)
    return started
