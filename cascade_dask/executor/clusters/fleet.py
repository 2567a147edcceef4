"""What a pool asks of a cluster that it owns."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cascade_dask.executor.clusters.description import Group

if TYPE_CHECKING:
    from distributed import Client


@dataclass
class Fleet:
    """`scale` sets the size of a group. `tend` is given the names of the live workers, and replaces lost ones.

    In a mixed fleet, the CPU group's workers declare the resource CPU, and the others GPU.
    """

    client: Client
    groups: dict[str, Group]
    scale: Callable[[str, int], object]
    tend: Callable[[Collection[str]], None] = lambda _: None
    _started: set[str] = field(default_factory=set)

    @property
    def is_mixed(self) -> bool:
        return len(self.groups) > 1

    def start(self, name: str) -> None:
        if name not in self._started:
            self._started.add(name)
            self.scale(name, self.groups[name].size)

    def stop(self, name: str) -> None:
        if name in self._started:
            self._started.remove(name)
            self.scale(name, 0)
