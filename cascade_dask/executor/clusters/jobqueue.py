"""SLURM, PBS, LSF and SGE. dask-jobqueue writes and submits the jobs; which ones should exist is decided here."""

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
from cascade_dask.executor.clusters.fleet import Fleet

_UNFINISHED_JOBS = {"slurm": "squeue -h -o %i -u", "pbs": "qstat -u", "lsf": "bjobs -w -u", "sge": "qstat -u"}
_CLUSTER_KEYS = ("scheduler_options", "security", "shared_temp_directory", "silence_logs", "protocol")
_STILLBORN_ALLOWED = 2
_ASK_QUEUE_S = (1.0, 30.0)
_GONE_WITHOUT_WORKERS_S = 120.0


def walltime_seconds(kind: str, text: str) -> int:
    """Each scheduler reads a short time limit in its own way."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", str(text).strip())
    if match is None:
        raise InputError(f'walltime is {text!r}, but must be a time such as "04:00:00"')
    parts = [int(part) for part in match[2].split(":")]
    if match[1]:
        parts += [0] * (3 - len(parts))
    elif (kind == "lsf" and len(parts) < 3) or (kind == "slurm" and len(parts) == 1):
        parts += [0]
    return int(match[1] or 0) * 86400 + sum(part * 60**power for power, part in enumerate(reversed(parts)))


def job_options(description: Description, name: str) -> dict[str, Any]:
    """dask-jobqueue's options for one job of a group."""
    kind, options = description.kind, {**description.options, **description.groups[name].options}

    def given(key: str) -> Any:
        return options.get(key, dask.config.get(f"jobqueue.{kind}.{key}", None))

    # A process a core, since detectors may hold the GIL; but one for a GPU.
    options["processes"] = given("processes") or (1 if name == "gpu" else given("cores"))
    args = [str(arg) for arg in given("worker_extra_args") or []]
    if not any("--resources" in arg for arg in args):
        args += ["--resources", "GPU=1" if name == "gpu" else f"CPU={given('cores')}"]
    elif len(description.groups) > 1 and not any(f"{name.upper()}=" in arg for arg in args):
        raise InputError(f"the {name} group names its own --resources, which must then include {name.upper()}=1")
    if given("walltime") and not any("--lifetime" in arg for arg in args):
        # A worker that retires hands its tasks back. One that is killed counts against them.
        limit = walltime_seconds(kind, given("walltime"))
        spare = min(max(0.05 * limit, 15), 300, limit / 4)
        args += ["--lifetime", f"{limit - 1.5 * spare:.0f}s", "--lifetime-stagger", f"{spare / 2:.0f}s"]
    # The worker must be the job's own process. A shell before it dies at SIGTERM, and leaves it out of SIGKILL's reach.
    options["python"] = f"exec env {given('python') or shlex.quote(sys.executable)}"
    exports = [f"export {key}={value}" for key, value in ALLOCATOR.items()]
    exports.append(f"export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON__MALLOC_TRIM_THRESHOLD_={2**28}")
    return options | {"worker_extra_args": args, "job_script_prologue": exports + (given("job_script_prologue") or [])}


@dataclass
class _Job:
    group: str
    name: str
    job: Any
    last_seen: float | None = None


class _Jobs:
    """The jobs that should be in the queue."""

    def __init__(self, cluster: Any, description: Description) -> None:
        self.cluster, self.description = cluster, description
        self.jobs: list[_Job] = []
        self._numbers, self._stillborn = itertools.count(), 0
        self._changed = self._asked = time.monotonic()
        shared = cluster.new_spec["options"]
        self.options = {}
        for name in description.groups:
            own = {k: v for k, v in job_options(description, name).items() if k not in _CLUSTER_KEYS}
            self.options[name] = {
                key: shared[key] for key in ("config_name", "interface", "protocol", "security")
            } | own
            cluster.job_cls(cluster.scheduler_address, name=name, **self.options[name])  # Checks the options.

    def scale(self, group: str, count: int) -> None:
        mine = [job for job in self.jobs if job.group == group]
        self.cancel(mine[count:])
        for _ in range(count - len(mine)):
            name = f"cascade-{group}-{next(self._numbers)}"
            job = self.cluster.job_cls(self.cluster.scheduler_address, name=name, **self.options[group])
            self.jobs.append(_Job(group, name, job))
            with wrap_errors(f"{self.description.kind} refused a {group} job", ClusterError):
                self.cluster.sync(job.start)
        self._changed = time.monotonic()

    def cancel(self, jobs: list[_Job]) -> None:
        async def close_all() -> None:
            # On the loop that submits, and after it: a submission that Ctrl-C cut across still gets its id there.
            for _ in range(50):
                if all(job.job.job_id for job in jobs):
                    break
                await asyncio.sleep(0.05)
            for first in range(0, len(jobs), 32):
                await asyncio.gather(*(job.job.close() for job in jobs[first : first + 32]))

        self.cluster.sync(close_all)
        self.jobs = [job for job in self.jobs if job not in jobs]

    def tend(self, workers: Collection[str]) -> None:
        # A job with several workers adds a number to its name for each.
        now, live = time.monotonic(), {"-".join(name.split("-")[:3]) for name in workers}
        for job in self.jobs:
            if job.name in live:
                if job.last_seen is None:
                    self._stillborn = 0
                job.last_seen = now
        silent = [job for job in self.jobs if job.name not in live]
        self._changed = max([self._changed, *(job.last_seen or 0 for job in silent)])
        # The queue is asked less and less often while jobs wait in it.
        pause = min(max((now - self._changed) / 10, _ASK_QUEUE_S[0]), _ASK_QUEUE_S[1])
        if not silent or now - self._asked < pause:
            return
        self._asked, queued = now, self._queued()
        for job in silent:
            hung = job.last_seen is not None and now - job.last_seen > _GONE_WITHOUT_WORKERS_S
            if hung or (queued is not None and str(job.job.job_id) not in queued):
                self._replace(job)

    def _replace(self, job: _Job) -> None:
        self._stillborn += job.last_seen is None
        if self._stillborn > _STILLBORN_ALLOWED * self.description.groups[job.group].size:
            logs = self.options[job.group].get("log_directory")
            raise ClusterError(
                f"{self._stillborn} jobs in a row, the last being {job.job.job_id}, ended before a worker connected. "
                f"See their logs{f' in {logs}' if logs else ''}: they need this Python, and a route to the scheduler."
            )
        count = sum(other.group == job.group for other in self.jobs)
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
def start(description: Description) -> Iterator[Fleet]:
    given = job_options(description, next(iter(description.groups)))
    # Anyone on the cluster's network could run code through a scheduler without TLS.
    options: dict[str, Any] = {"security": True, "shared_temp_directory": ".", "silence_logs": logging.CRITICAL} | given
    options["security"] = options["security"] or None
    options["scheduler_options"] = {"dashboard_address": "127.0.0.1:0"} | options.get("scheduler_options", {})
    with ExitStack() as stack:
        with wrap_errors(f"{description.file} does not describe a {description.kind} cluster"):
            cluster = stack.enter_context(getattr(dask_jobqueue, f"{description.kind.upper()}Cluster")(**options))
            jobs = _Jobs(cluster, description)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(lambda: jobs.cancel(jobs.jobs))
        yield Fleet(client, description.groups, jobs.scale, jobs.tend)
