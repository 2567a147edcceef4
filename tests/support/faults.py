"""A run that meets one fault in a chosen phase. The benchmarks use it too.

No fault races the run. For a kill or a full disk, `pause/sitecustomize.py` stops the run in the middle of one of the
phase's writes until the fault is in. The image's server goes wrong on a request that it knows to be the phase's.
"""

import contextlib
import errno
import functools
import http.server
import json
import math
import os
import random
import re
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
import services
from helpers import blobs, pyramid, wait_for, write_ome

import cascade_dask as cd


class Phase(NamedTuple):
    """A part of a run, known by a `pattern` for the paths that it writes. It makes at least `writes` of them."""

    pattern: str
    writes: int = 1
    reads_image: bool = False
    on_driver: bool = False
    calibrating: bool = False


PHASES = {
    "start": Phase(r"run\.json", on_driver=True),
    "calibration scan": Phase(r"journal/\w+/last/scan/", 4, reads_image=True, calibrating=True),
    "calibration merge": Phase(r"journal/\w+/last/merge-", 3, calibrating=True),
    "gate scan": Phase(r"journal/\w+/stage-0/scan/", 4, reads_image=True),
    "gate merge": Phase(r"journal/\w+/stage-0/merge-"),
    "masks": Phase(r"masks/", 2, on_driver=True),
    "last scan": Phase(r"journal/\w+/last/scan/", 4, reads_image=True),
    "last merge": Phase(r"journal/\w+/last/merge-"),
    "table": Phase(r"objects\.parquet/"),
    "labels": Phase(r"labels\.ome\.zarr/"),
    "audit scan": Phase(r"journal/\w+/audit-\d+/scan/", 4, reads_image=True),
    "audit merge": Phase(r"journal/\w+/audit-\d+/merge-"),
    "audit table": Phase(r"journal/\w+/audit-\d+/objects\.parquet/"),
    "audit result": Phase(r"audit\.parquet/", on_driver=True),
    "checksums": Phase(r"checksums/", 3, on_driver=True),
    "summary": Phase(r"summary\.json", on_driver=True),
}
SERVER_KINDS = ["throttle", "timeout", "truncate"]
KINDS = ["worker", "driver", "scheduler", *SERVER_KINDS, "disk", "slurm"]

# Chunks are as large as blocks, so that no phase finds all of its voxels in a cache.
BLOCK = 16
RECIPE = f"""
audit = 1

[[stage]]
level = 1
threshold = 1100
block = {BLOCK}
detector = {{ kind = "intensity" }}

[[stage]]
threshold = 1000
min_size = 4
block = {BLOCK}
halo = 0
detector = {{ kind = "function", target = "model:score" }}
"""
MODEL = "def score(block):\n    return block\n"
RECALL = 0.9
DISK_BYTES = 2**23
HANG_S = 150


class FaultNeverCame(AssertionError):
    """The trial shows nothing, since its fault did not land in its phase."""


def why_not(kind):
    if kind == "disk" and (sys.platform != "linux" or os.geteuid() != 0):
        return "mounting a small disk needs root on Linux"
    return services.why_no_slurm() if kind == "slurm" else None


def phases_of(kind):
    """The names of the phases that a kind of fault can meet."""
    if kind == "driver":
        return list(PHASES)
    if kind in SERVER_KINDS:
        return [name for name, phase in PHASES.items() if phase.reads_image]
    return [name for name, phase in PHASES.items() if not phase.on_driver]


@dataclass(frozen=True)
class Watch:
    """The test's side of `pause/sitecustomize.py`, for a run into `out`."""

    out: Path
    control: Path
    phase: Phase

    def environment(self, count):
        """That of processes which pause at the phase's `count`th write, or never for 0."""
        aim = {"out": str(self.out), "control": str(self.control), "pattern": self.phase.pattern, "count": count}
        path = [str(Path(__file__).with_name("pause")), os.environ.get("PYTHONPATH")]
        return os.environ | {"FAULT_AIM": json.dumps(aim), "PYTHONPATH": os.pathsep.join(filter(None, path))}

    def is_in_phase(self):
        """Whether the latest write of any phase was one of this phase."""
        log = self.control / "writes"
        writes = log.read_text().splitlines() if log.exists() else []
        known = [name for name in writes if any(re.match(phase.pattern, name) for phase in PHASES.values())]
        return bool(known and re.match(self.phase.pattern, known[-1])) and not self._has_passed()

    def paused_process(self, driver):
        """Wait for the process that is paused in the phase."""
        link = self.control / "paused"
        wait_for(lambda: link.is_symlink() or driver.poll() is not None, HANG_S)
        if driver.poll() is not None or self._has_passed():
            raise FaultNeverCame(f"the run did not pause at {self.phase.pattern}")
        return psutil.Process(int(os.readlink(link)))

    def release(self):
        (self.control / "released").touch()

    def _has_passed(self):
        """Calibration writes where the last stage does, until it has saved its decision."""
        return (self.out / ("calibration.json" if self.phase.calibrating else "summary.json")).exists()


@dataclass
class Outage:
    """The server misbehaves on `length` requests for chunks, from the first that it gets in the watched phase."""

    kind: str
    watch: Watch
    length: float
    spoiled: int = 0

    def spoils_next(self):
        if self.spoiled >= self.length or not (self.spoiled or self.watch.is_in_phase()):
            return False
        self.spoiled += 1
        return True


class Storage(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        outage = self.server.outage
        with self.server.lock:
            is_spoiled = "/c/" in self.path and outage is not None and outage.spoils_next()
        if not is_spoiled:
            super().do_GET()
        elif outage.kind == "throttle":
            self.send_error(503, "SlowDown")
        elif outage.kind == "timeout":
            time.sleep(0.3)  # The connection then closes with no answer.
        else:
            with self.send_head() as file:
                content = file.read()
            self.wfile.write(content[: len(content) // 2])

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), functools.partial(Storage, directory=folder))
        self.outage = None
        self.lock = threading.Lock()

    def handle_error(self, *_):
        pass  # Killed clients leave broken pipes.


class Bench:
    """A recipe and a served image in `folder`. Undisturbed and resumed runs use `client`."""

    def __init__(self, folder, server, client):
        self.folder = folder
        self.server = server
        self.client = client
        self.image = f"http://127.0.0.1:{server.server_port}/a.zarr"
        self._undisturbed = {}

    def trial(self, kind, phase_name, seed, outages=(3, 10, math.inf)):
        """How the run ended, "finished" or "resumed". Raises unless the fault landed and the result is unharmed.

        `seed` picks the write to pause at, or which of `outages` is the number of requests that go wrong.
        """
        phase = PHASES[phase_name]
        dice = random.Random(f"{kind} {phase_name} {seed}")
        recall = RECALL if phase.calibrating else None
        place = self.folder / f"{kind}-{phase_name}-{seed}".replace(" ", "-")
        disk = place / "disk"
        disk.mkdir(parents=True)
        watch = Watch(disk / "out", place, phase)
        environment = watch.environment(0 if kind in SERVER_KINDS else dice.randint(1, phase.writes))
        with contextlib.ExitStack() as stack:
            options, scheduler = ["--workers", "2"], None
            if kind == "scheduler":
                address, scheduler = stack.enter_context(services.scheduler(1, 2, env=environment))
                options = ["--scheduler", address]
            elif kind == "slurm":
                options = ["--cluster", services.small_slurm_file(place / "slurm.toml")]
            elif kind == "disk":
                subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "tmpfs", disk], check=True)
                stack.callback(subprocess.run, ["umount", "-l", disk], check=True)
            if recall:
                options += ["--recall", str(recall)]
            start = functools.partial(self._started, watch.out, options, environment)
            if kind in SERVER_KINDS:
                status, errors = self._through_outage(start, Outage(kind, watch, dice.choice(outages)))
            else:
                status, errors = _through_pause(start, kind, watch, scheduler)
            _check_ending(kind, status, errors)
            result = self._run(watch.out, recall) if status else cd.open_result(watch.out)
            _check_same(result, self.undisturbed(recall))
        return "resumed" if status else "finished"

    def undisturbed(self, recall):
        if recall not in self._undisturbed:
            self._undisturbed[recall] = self._run(self.folder / f"undisturbed-{recall}", recall)
        return self._undisturbed[recall]

    def _run(self, out, recall):
        return cd.run(self.folder / "recipe.toml", self.image, out, recall=recall, client=self.client, progress=False)

    @contextlib.contextmanager
    def _started(self, out, options, environment):
        command = [sys.executable, "-m", "cascade_dask", "run", "recipe.toml", self.image, "-o", out, *options]
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=self.folder, env=environment, **streams) as driver:
            try:
                yield driver
            finally:
                driver.kill()

    def _through_outage(self, start, outage):
        """The exit status and the messages of a run that meets `outage`."""
        self.server.outage = outage
        try:
            with start() as driver:
                errors = driver.communicate(timeout=HANG_S)[1]
        finally:
            self.server.outage = None
        if not outage.spoiled:
            raise FaultNeverCame(f"no chunk was asked for after {outage.watch.phase.pattern}")
        assert driver.returncode or outage.length < math.inf, "the run finished without the rest of its image"
        return driver.returncode, errors


@contextlib.contextmanager
def bench(folder, client):
    folder = folder.resolve()
    write_ome(folder / "a.zarr", pyramid(blobs((320, 320), share=0.01), [2]), chunks=BLOCK)
    (folder / "model.py").write_text(MODEL)
    (folder / "recipe.toml").write_text(RECIPE)
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield Bench(folder, server, client)
        finally:
            server.shutdown()


def _through_pause(start, kind, watch, scheduler):
    """The exit status and the messages of a run that meets a fault while it is paused."""
    ballast = watch.out.with_name("ballast")
    with start() as driver:
        try:
            paused = watch.paused_process(driver)
            assert (paused.pid == driver.pid) == watch.phase.on_driver
            if kind == "disk":
                _fill(ballast)
            elif kind == "slurm":
                _end(paused, lambda: subprocess.run(["scancel", paused.environ()["SLURM_JOB_ID"]], check=True))
            else:
                victim = psutil.Process({"worker": paused, "driver": driver, "scheduler": scheduler}[kind].pid)
                _end(victim, victim.kill)
        finally:
            watch.release()
        errors = driver.communicate(timeout=HANG_S)[1]
    ballast.unlink(missing_ok=True)
    return driver.returncode, errors


def _end(process, how):
    if not _is_alive(process):
        raise FaultNeverCame(f"process {process.pid} had ended already")
    how()
    wait_for(lambda: not _is_alive(process))


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _fill(ballast):
    try:
        ballast.write_bytes(bytes(DISK_BYTES + 1))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
    else:
        raise FaultNeverCame("the disk did not fill")


def _check_ending(kind, status, errors):
    """A run outlives its workers. Any other fault that ends it is named in its last message."""
    assert "Traceback" not in errors, errors
    message = errors.split("error: ")[-1]
    if kind in ("worker", "slurm"):
        assert status == 0, errors
    elif kind == "driver":
        assert status < 0, errors
    elif kind in SERVER_KINDS:
        assert status == 0 or (status == 1 and "reading failed" in message), errors
    else:
        assert status == 1 and {"scheduler": "scheduler", "disk": "No space left"}[kind] in message, errors
    if kind == "slurm":
        assert not services.jobs("-t", "PENDING,RUNNING")


def _check_same(result, expected):
    pd.testing.assert_frame_equal(result.objects, expected.objects, check_exact=True)
    pd.testing.assert_frame_equal(result.missed, expected.missed, check_exact=True)
    np.testing.assert_array_equal(result.labels, expected.labels)
    np.testing.assert_array_equal(result.reasons[-1], expected.reasons[-1])
    for figure in ("blocks", "recall", "recall_low", "recall_high"):
        assert result.summary["audit"][figure] == expected.summary["audit"][figure]
