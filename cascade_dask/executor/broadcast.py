"""Sends the large things of a run to the workers once: its detectors with their files, its image and its session."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import Worker, WorkerPlugin

from cascade_dask.detectors import Detector
from cascade_dask.engine.session import Session
from cascade_dask.errors import wrap_errors
from cascade_dask.executor.allocator import keeping_memory
from cascade_dask.image import Image
from cascade_dask.image.scratch.levels import decoded_once

MAX_FILE_BYTES = 2**31
_LATE_S = 2.0


class Parcel(WorkerPlugin):
    """One object, which the scheduler hands to every worker, late ones too. It is unpacked on first use.

    `file` is the content of a detector's file, for workers that do not see the client's disk. Of an image, each
    machine keeps up to `scratch_bytes` of decoded chunks beside its workers' own folders, until the parcel is removed.
    """

    def __init__(self, name: str, content: bytes, file: bytes | None, scratch_bytes: float) -> None:
        self.name, self.content, self.file, self.scratch_bytes = name, content, file, scratch_bytes

    def setup(self, worker: Worker) -> None:
        self.worker, self.lock = worker, threading.Lock()
        self.loaded: Any = None
        self.held = ExitStack()

    def teardown(self, worker: Worker) -> None:
        self.loaded = None
        self.held.close()
        if (torch := sys.modules.get("torch")) and hasattr(torch, "cuda"):
            torch.cuda.empty_cache()

    def unpacked(self) -> Any:
        with self.lock, wrap_errors("a worker cannot load the detectors and the image"):
            if self.loaded is None:
                loaded = _Unpickler(self.content, self.worker).load()
                if self.file is not None and not (
                    os.path.isfile(loaded.path) and Path(loaded.path).read_bytes() == self.file
                ):
                    copy = self.held.enter_context(tempfile.TemporaryDirectory(dir=self.worker.local_directory))
                    path = Path(copy, os.path.basename(loaded.path))
                    path.write_bytes(self.file)
                    object.__setattr__(loaded, "path", str(path))
                if isinstance(loaded, Detector):
                    self.held.enter_context(keeping_memory())
                elif isinstance(loaded, Image):
                    loaded = self._shared(loaded, "image")
                elif isinstance(loaded, Session):
                    loaded.shared = self._shared
                self.loaded = loaded
            return self.loaded

    def _shared(self, image: Image, role: str) -> Image:
        if not self.scratch_bytes:
            return image
        # A parcel's name is never used again, so what one run leaves cannot serve another.
        name = hashlib.sha256(ascii((self.name, role, image.location, image.options)).encode()).hexdigest()[:32]
        parent = os.path.dirname(self.worker.local_directory)
        return self.held.enter_context(decoded_once(image, parent, name, self.scratch_bytes))


def unpack(worker: Worker, name: str) -> Any:
    # When another worker dies during the handing out, a task can arrive first.
    deadline = time.monotonic() + _LATE_S
    while name not in worker.plugins and time.monotonic() < deadline:
        time.sleep(0.01)
    parcel = worker.plugins[name]
    assert isinstance(parcel, Parcel)
    return parcel.unpacked()


def pack(name: str, value: Any, share: Callable[[Any], str], with_file: bool, scratch_bytes: float) -> Parcel:
    """`share` sends each detector or image within `value` as a parcel of its own, and gives its name."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> str | None:
            return share(item) if item is not value and isinstance(item, Detector | Image) else None

    buffer = io.BytesIO()
    with wrap_errors("the detectors and the image cannot be sent to the workers"):
        Pickler(buffer, protocol=5).dump(value)
        path = getattr(value, "path", None) if with_file and isinstance(value, Detector) else None
        is_small_file = isinstance(path, str) and os.path.isfile(path) and os.path.getsize(path) < MAX_FILE_BYTES
        file = Path(str(path)).read_bytes() if is_small_file else None
        return Parcel(name, buffer.getvalue(), file, scratch_bytes)


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, worker: Worker) -> None:
        super().__init__(io.BytesIO(content))
        self.worker = worker

    def persistent_load(self, name: str) -> Any:
        return unpack(self.worker, name)
