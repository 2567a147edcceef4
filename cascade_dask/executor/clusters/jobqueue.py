"""Starts a cluster on SLURM, PBS, LSF or SGE.

dask-jobqueue writes and submits the jobs; which ones should exist is decided here.
"""

from __future__ import annotations

import asyncio
import getpass
import itertools
import logging
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import dask
import dask_jobqueue
from distributed import Client

from cascade_dask.errors import ClusterError, InputError, wrap_errors
from cascade_dask.executor.allocator import ALLOCATOR
from cascade_dask.executor.clusters.description import Description
from cascade_dask.executor.clusters.managed import ManagedCluster
from cascade_dask.executor.scheduler import InProcessScheduler
from cascade_dask.executor.transfers import TRANSFERS

logger = logging.getLogger(__name__)

_UNFINISHED_JOBS = {"slurm": "squeue -h -o %i -u", "pbs": "qstat -u", "lsf": "bjobs -w -u", "sge": "qstat -u"}
_CLUSTER_KEYS = ("scheduler_options", "security", "shared_temp_directory", "silence_logs", "protocol")
_SHARED_KEYS = ("config_name", "interface", "protocol", "security")
_FAILED_STARTS_PER_JOB = 2
_SHORTEST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 30.0
_JOB_ID_WAIT_S = 2.5
_CANCELLED_AT_ONCE = 32
_GONE_WITHOUT_WORKERS_S = 120.0


def walltime_seconds(kind: str, text: str) -> int:
    """The seconds of a time limit. Each batch system reads a short one, such as "5:30", in its own way."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(text).strip())
    if match is None:
        raise InputError(f'walltime is {text!r}, but must be a time such as "04:00:00"')
    parts = [int(part) for part in match[2].split(":")]
    days = int(match[1]) if match[1] else 0
    if match[1]:
        parts += [0] * (3 - len(parts))
    elif (kind == "lsf" and len(parts) < 3) or (kind == "slurm" and len(parts) == 1):
        parts += [0]
    return days * 86400 + sum(part * 60**power for power, part in enumerate(reversed(parts)))


def job_options(description: Description, name: str) -> dict[str, Any]:
    """dask-jobqueue's options for one job of a group."""
    kind = description.kind
    options = {**description.options, **description.groups[name].options}

    def given(key: str, default: Any = None) -> Any:
        """The file's value, or else that of Dask's settings, or else `default`."""
        value = options.get(key, dask.config.get(f"jobqueue.{kind}.{key}", None))
        return value if value else default

    # A process a core, since detectors may hold the GIL; but one for a GPU.
    options["processes"] = given("processes", 1 if name == "gpu" else given("cores"))
    args = [str(arg) for arg in given("worker_extra_args", [])]
    if not any("--resources" in arg for arg in args):
        args += ["--resources", "GPU=1" if name == "gpu" else f"CPU={given('cores')}"]
    elif len(description.groups) > 1 and not any(f"{name.upper()}=" in arg for arg in args):
        raise InputError(f"the {name} group names its own --resources, which must then include {name.upper()}=1")
    if given("walltime") and not any("--lifetime" in arg for arg in args):
        # A worker that retires hands its tasks back. One that is killed counts against them.
        limit = walltime_seconds(kind, given("walltime"))
        # A twentieth of the limit, from 15 seconds to 5 minutes, is left for its last task.
        spare = min(max(0.05 * limit, 15), 300, limit / 4)
        args += ["--lifetime", f"{limit - 1.5 * spare:.0f}s", "--lifetime-stagger", f"{spare / 2:.0f}s"]
    # The worker must be the job's own process. A shell before it dies at SIGTERM, and leaves it out of SIGKILL's reach.
    options["python"] = f"exec env {given('python', shlex.quote(sys.executable))}"
    exports = [f"export {key}={value}" for key, value in ALLOCATOR.items()]
    exports += [f"export {key}=${{{key}:-{value}}}" for key, value in TRANSFERS.items()]
    exports.append(f"export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__MALLOC_TRIM_THRESHOLD_={2**28}")
    return options | {"worker_extra_args": args, "job_script_prologue": exports + given("job_script_prologue", [])}


@dataclass
class _Job:
    """A batch job. `handle` is dask-jobqueue's, and `last_seen` is when one of its workers last was connected."""

    group: str
    name: str
    handle: Any
    last_seen: float | None = None


class _Jobs:
    """The jobs that should be in the queue."""

    def __init__(self, cluster: Any, description: Description) -> None:
        self.cluster = cluster
        self.description = description
        self.jobs: list[_Job] = []
        self._numbers = itertools.count()
        self._failed_starts = 0
        self._changed_at = time.monotonic()
        self._asked_at = time.monotonic()

    def options(self, group: str) -> dict[str, Any]:
        """The keywords of dask-jobqueue's job class for a group."""
        shared = {key: self.cluster.new_spec["options"][key] for key in _SHARED_KEYS}
        own = job_options(self.description, group)
        return shared | {key: value for key, value in own.items() if key not in _CLUSTER_KEYS}

    def new_handle(self, group: str, name: str) -> Any:
        """A job that is not submitted yet. Wrong options are refused here."""
        return self.cluster.job_cls(self.cluster.scheduler_address, name=name, **self.options(group))

    def scale(self, group: str, count: int) -> None:
        """Submit or cancel jobs until the group has `count`."""
        present = [job for job in self.jobs if job.group == group]
        self.cancel(present[count:])
        for _ in range(count - len(present)):
            name = f"cascade-{group}-{next(self._numbers)}"
            job = _Job(group, name, self.new_handle(group, name))
            self.jobs.append(job)
            with wrap_errors(f"{self.description.kind} refused a {group} job", ClusterError):
                self.cluster.sync(job.handle.start)
            logger.info("submitted the %s job %s, as %s", group, job.handle.job_id, name)
        self._changed_at = time.monotonic()

    def cancel(self, jobs: list[_Job]) -> None:
        """Take `jobs` out of the queue."""

        async def close_all() -> None:
            # On the loop that submits, and after it: a submission that Ctrl-C cut across still gets its id there.
            deadline = time.monotonic() + _JOB_ID_WAIT_S
            while not all(job.handle.job_id for job in jobs) and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            for first in range(0, len(jobs), _CANCELLED_AT_ONCE):
                await asyncio.gather(*(job.handle.close() for job in jobs[first : first + _CANCELLED_AT_ONCE]))

        self.cluster.sync(close_all)
        for job in jobs:
            logger.info("cancelled the %s job %s", job.group, job.handle.job_id)
        self.jobs = [job for job in self.jobs if job not in jobs]

    def replace_lost(self, workers: Collection[str]) -> None:
        """Submit again each job that has none of `workers`, and has left the queue or hangs."""
        now = time.monotonic()
        # A job with several workers adds a number to its name for each.
        live = {"-".join(name.split("-")[:3]) for name in workers}
        silent = []
        for job in self.jobs:
            if job.name in live:
                if job.last_seen is None:
                    self._failed_starts = 0
                job.last_seen = now
            else:
                silent.append(job)
                if job.last_seen is not None:
                    self._changed_at = max(self._changed_at, job.last_seen)
        # The queue is asked less and less often while jobs wait in it.
        pause = min(max((now - self._changed_at) / 10, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        if not silent or now - self._asked_at < pause:
            return
        self._asked_at = now
        queued = self._queued()
        for job in silent:
            hangs = job.last_seen is not None and now - job.last_seen > _GONE_WITHOUT_WORKERS_S
            if hangs or (queued is not None and str(job.handle.job_id) not in queued):
                self._replace(job)

    def _replace(self, job: _Job) -> None:
        if job.last_seen is None:
            self._failed_starts += 1
        if self._failed_starts > _FAILED_STARTS_PER_JOB * self.description.groups[job.group].size:
            logs = self.options(job.group).get("log_directory")
            where = f" in {logs}" if logs else ""
            raise ClusterError(
                f"{self._failed_starts} jobs in a row, the last being {job.handle.job_id}, ended before a worker "
                f"connected. See their logs{where}: they need this Python, and a route to the scheduler."
            )
        logger.info("the %s job %s has no worker and will bring none, so it is replaced", job.group, job.handle.job_id)
        count = sum(1 for other in self.jobs if other.group == job.group)
        self.cancel([job])
        self.scale(job.group, count)

    def _queued(self) -> set[str] | None:
        """The numbers that begin the lines of the queue's listing, or None if it does not answer."""
        command = [*_UNFINISHED_JOBS[self.description.kind].split(), getpass.getuser()]
        try:
            listing = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
        except (OSError, subprocess.SubprocessError):
            return None
        return set(re.findall(r"^\s*(\d+)", listing, re.MULTILINE))


@contextmanager
def start(description: Description) -> Iterator[ManagedCluster]:
    """A scheduler in this process, with no jobs yet. All jobs are cancelled when the context ends."""
    given = job_options(description, next(iter(description.groups)))
    # Anyone on the cluster's network could run code through a scheduler without TLS.
    options: dict[str, Any] = {"security": True, "shared_temp_directory": ".", "silence_logs": False} | given
    if not options["security"]:
        options["security"] = None
    options["scheduler_options"] = {"dashboard_address": "127.0.0.1:0"} | options.get("scheduler_options", {})
    with ExitStack() as stack:
        with wrap_errors(f"{description.file} does not describe a {description.kind} cluster"):
            cluster_class = getattr(dask_jobqueue, f"{description.kind.upper()}Cluster")
            cluster = stack.enter_context(cluster_class(scheduler_cls=InProcessScheduler, **options))
            jobs = _Jobs(cluster, description)
            for group in description.groups:
                jobs.new_handle(group, group)  # Before any job is submitted.
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(lambda: jobs.cancel(jobs.jobs))
        yield ManagedCluster(client, description.groups, jobs.scale, jobs.replace_lost)
