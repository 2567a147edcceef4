"""A cluster that a run has started, and scales."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cascade_dask.executor.clusters.description import Group

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)


@dataclass
class ManagedCluster:
    """Groups of workers that can be started and stopped.

    Attributes:
        scale: Sets the size of a group.
        replace_lost_jobs: Is given the names of the live workers, and asks again for those that are gone.
    """

    client: Client
    groups: dict[str, Group]
    scale: Callable[[str, int], object]
    replace_lost_jobs: Callable[[Collection[str]], None] = lambda _: None
    _started: set[str] = field(default_factory=set)

    @property
    def is_mixed(self) -> bool:
        """Whether it has both groups. Their workers then declare the resources CPU and GPU."""
        return len(self.groups) > 1

    def start(self, name: str) -> None:
        """Ask for a group's workers, unless that has been done."""
        if name not in self._started:
            logger.info("starting the %s group, of %d", name, self.groups[name].size)
            self._started.add(name)
            self.scale(name, self.groups[name].size)

    def stop(self, name: str) -> None:
        """Give a group's workers back."""
        if name in self._started:
            logger.info("stopping the %s group", name)
            self._started.remove(name)
            self.scale(name, 0)
