"""Keeps a worker that outlives a run from using modules, or what they loaded, after the files have changed."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cascade_dask.detectors.fingerprint import Survey, survey
from cascade_dask.detectors.fingerprint.modules import locate, parsed
from cascade_dask.detectors.fingerprint.state import constants
from cascade_dask.detectors.target import Target
from cascade_dask.errors import InputError

Stamp = tuple[int, int, int] | None
"""A file's inode, size and time of last change, if it exists."""

# Linux gives the start of a process from a boot time in whole seconds.
_CLOCK_SLACK_S = 2
_INTERPRETER = uuid.uuid4().hex

_lock = threading.Lock()
_imported_with: dict[str, dict[Path, Stamp]] = {}
"""For each module, its detector's files as they were when it was imported."""


@dataclass(frozen=True)
class Imports:
    """What a detector takes from the disk, as the driver saw it. Unpickling it prepares a worker.

    `modules` has the digest of each of the user's modules, and `altered` that of each constant in them whose value
    in the driver is not the one in the file.
    """

    target: Target | None
    modules: dict[str, str]
    data_files: list[Path]
    altered: dict[tuple[str, str], str]
    driver: tuple[str, int]

    @classmethod
    def of(cls, found: Survey) -> Imports:
        own = found.walk.modules.own
        altered = {}
        for (module, name), value in found.walk.module_globals.items():
            written = constants(own[module].source.tree) if module in own else {}
            if name in written and (digest := survey(value).digest()) != survey(written[name]).digest():
                altered[module, name] = digest
        modules = {name: module.source.digest for name, module in own.items()}
        return cls(next(iter(found.walk.targets), None), modules, found.data_files(), altered, _process())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.prepare()

    def prepare(self) -> None:
        """Have this process import the modules anew, if they or the detector's files have changed."""
        _forget_numba_functions()
        is_driver = self.driver == _process()
        if is_driver and self.target is None:
            return  # This process has the very objects that the user gave.
        with _lock:
            self._drop_stale(self._module_files(), is_driver)
        self._check_constants()

    def _module_files(self) -> dict[str, Path]:
        importlib.invalidate_caches()
        files = {}
        for name, digest in self.modules.items():
            if file := locate(name, self.target.root if self.target else None):
                if parsed(file.read_bytes()).digest != digest:
                    raise InputError(
                        f"a worker's {file} differs from the module {name} that the run began with. "
                        "Give every worker the same version, and do not edit it during a run."
                    )
                files[name] = file
        return files

    def _drop_stale(self, files: dict[str, Path], is_driver: bool) -> None:
        stamps = {file: _stamp(file) for file in [*files.values(), *self.data_files]}
        names = set(files)
        if self.target and self.target.travels:
            names.add(self.target.private_name)
        if is_driver:
            # What the user has imported here stays, unless it is out of date itself.
            for name in (files.keys() & sys.modules.keys()) - _imported_with.keys():
                if not _is_stale(name, files[name], {files[name]: stamps[files[name]]}):
                    names.remove(name)
        # All go together, since one may hold what it took from another.
        if any(name in sys.modules and _is_stale(name, files.get(name), stamps) for name in names):
            for name in list(sys.modules):
                if name in names or name.partition(".")[0] in names:
                    del sys.modules[name]
        for name in names:
            earlier = _imported_with.get(name, {}) if name in sys.modules else {}
            _imported_with[name] = earlier | stamps
        for file in {*files.values(), *self.data_files}:
            _drop_old_bytecode(file)

    def _check_constants(self) -> None:
        for (module, name), digest in self.altered.items():
            if survey(getattr(importlib.import_module(module), name)).digest() != digest:
                raise InputError(
                    f"{module}.{name} has another value in this program than in its file, which the workers import. "
                    f"Pass the value in args, or write it in the file and reload {module}."
                )


def _forget_numba_functions() -> None:
    """Numba unpickles a function that it has met before as the earlier copy, with the globals that it had then."""
    if dispatcher := sys.modules.get("numba.core.dispatcher"):
        dispatcher.Dispatcher._memo.clear()


def _process() -> tuple[str, int]:
    return _INTERPRETER, os.getpid()


def _stamp(file: Path) -> Stamp:
    with suppress(OSError):
        about = file.stat()
        return about.st_ino, about.st_size, about.st_ctime_ns
    return None


def _is_stale(name: str, file: Path | None, stamps: dict[Path, Stamp]) -> bool:
    """Whether an imported module is not the one in `file`, or may have read other versions of the stamped files."""
    import psutil

    if file is not None and getattr(sys.modules[name], "__file__", None) != str(file):
        return True
    known = _imported_with.get(name, {})
    started_ns = (psutil.Process().create_time() - _CLOCK_SLACK_S) * 1e9
    for path, stamp in stamps.items():
        if path in known and known[path] != stamp:
            return True
        if path not in known and stamp is not None and stamp[-1] > started_ns:
            return True
    return False


def _drop_old_bytecode(file: Path) -> None:
    """Python goes by a file's size and whole seconds, so it misses a quick edit of one digit."""
    if file.suffix == ".py":
        cached = Path(importlib.util.cache_from_source(str(file)))
        with suppress(OSError):
            if cached.stat().st_mtime_ns <= file.stat().st_ctime_ns:
                cached.unlink()
