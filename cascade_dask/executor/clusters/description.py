"""Reads cluster files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cascade_dask import validation
from cascade_dask.errors import InputError

KINDS = ("slurm", "pbs", "lsf", "sge", "gateway", "kubernetes")
MAX_COUNT = 10_000


class Group(NamedTuple):
    """`size` batch jobs, or workers, that are alike. `options` belong to the site and its Dask library."""

    size: int
    options: dict[str, Any]


@dataclass(frozen=True)
class Description:
    """The content of a cluster file. `groups` has "cpu", "gpu" or both. `options` are for the whole cluster."""

    file: Path
    kind: str
    options: dict[str, Any]
    groups: dict[str, Group]


def read_description(path: str | os.PathLike[str]) -> Description:
    """The cluster file at `path`. Raises InputError if it is wrong."""
    file, content = validation.toml("cluster file", path)
    try:
        content = validation.known(content, ["kind", "options", "cpu", "gpu"], "at the top")
        kind = validation.choice("kind", content.get("kind"), KINDS)
        for key in content.keys() - {"kind"}:
            validation.table(key, content[key])
        groups: dict[str, Group] = {}
        for name in ("cpu", "gpu"):
            if name in content:
                options = dict(content[name])
                count = validation.whole(f"{name}.count", options.pop("count", 1), 1, MAX_COUNT)
                groups[name] = Group(count, options)
        if not groups or (kind == "gateway" and len(groups) > 1):
            raise InputError(f"it needs a [cpu] or a [gpu] table{'' if kind == 'gateway' else ', or both'}")
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return Description(file, kind, dict(content.get("options", {})), groups)
