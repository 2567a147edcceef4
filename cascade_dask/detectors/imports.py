"""The user's modules that a detector imports, and how a process gets the version that the run began with.

A worker may outlive a run, and must not go on using a module, or what that loaded, after the files have changed.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import threading
import uuid
import weakref
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from cascade_dask.detectors.fingerprint import Dependencies, dependencies_of
from cascade_dask.detectors.fingerprint.modules import locate, parsed
from cascade_dask.detectors.fingerprint.state import constants
from cascade_dask.detectors.recipe_modules import RecipeModules
from cascade_dask.detectors.target import Target
from cascade_dask.errors import InputError


class FileStamp(NamedTuple):
    """What tells one version of a file from another, without reading it."""

    inode: int
    size: int
    changed_ns: int


FileStamps = dict[Path, FileStamp | None]
"""The stamp of each of some files, or None if it does not exist."""

# Linux gives the start of a process from a boot time in whole seconds.
_CLOCK_SLACK_S = 2
_INTERPRETER = uuid.uuid4().hex

_lock = threading.Lock()
_imported_with: dict[str, FileStamps] = {}
"""For each module on the process's own path, its detector's files as they were when it was imported."""
_recipe_stamps: weakref.WeakKeyDictionary[RecipeModules, FileStamps] = weakref.WeakKeyDictionary()
"""The same for the modules of each recipe that a loaded detector still uses."""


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
    def of(cls, found: Dependencies) -> Imports:
        """The imports of a detector in this process."""
        own = found.walk.modules.own
        altered = {}
        for (module, name), value in found.walk.module_globals.items():
            written = constants(own[module].source.tree) if module in own else {}
            if name not in written:
                continue
            digest = dependencies_of(value).digest()
            if digest != dependencies_of(written[name]).digest():
                altered[module, name] = digest
        modules = {name: module.source.digest for name, module in own.items()}
        return cls(next(iter(found.walk.targets), None), modules, found.data_files(), altered, _process())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.prepare()

    def prepare(self) -> None:
        """Have this process import the modules on its own path anew, if they or the detector's files have changed."""
        _forget_numba_functions()
        is_driver = self.driver == _process()
        if is_driver and self.target is None:
            return  # This process has the very objects that the user gave.
        with _lock:
            files = self._module_files()
            stamps = self._stamps(files)
            on_path = {name: file for name, file in files.items() if self._is_on_path(name, file)}
            _drop_stale(on_path, stamps, is_driver)
            for file in stamps:
                _drop_old_bytecode(file)
        self._check_constants()

    def recipe_modules(self) -> AbstractContextManager[None]:
        """The context in which the target is imported and called. Detectors with unchanged files share one."""
        if self.target is None or self.target.root is None:
            return nullcontext()
        with _lock:
            files = self._module_files()
            stamps = self._stamps(files)
            own = {name for name, file in files.items() if not self._is_on_path(name, file)}
            modules = _modules_in_use(self.target.root, stamps)
            if modules is None:
                modules = RecipeModules(self.target.root)
            modules.claim({self.target.private_name, *own}, go_first=any(locate(name, None) for name in own))
            _recipe_stamps[modules] = _recipe_stamps.get(modules, {}) | stamps
        return modules

    def _is_on_path(self, name: str, file: Path) -> bool:
        """Whether this process would import `file` as `name` without the recipe's folder."""
        if self.target is None or self.target.root is None:
            return True
        found = locate(name, None)
        return found is not None and found.resolve() == file.resolve()

    def _module_files(self) -> dict[str, Path]:
        """This process's file of each module. Raises InputError if one is not as the driver saw it."""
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

    def _stamps(self, module_files: dict[str, Path]) -> FileStamps:
        return {file: _stamp(file) for file in [*module_files.values(), *self.data_files]}

    def _check_constants(self) -> None:
        for (module, name), digest in self.altered.items():
            if dependencies_of(getattr(importlib.import_module(module), name)).digest() != digest:
                raise InputError(
                    f"{module}.{name} has another value in this program than in its file, which the workers import. "
                    f"Pass the value in args, or write it in the file and reload {module}."
                )


def _modules_in_use(folder: Path, stamps: FileStamps) -> RecipeModules | None:
    """The modules that another detector has imported from `folder`, if none of the stamped files has changed since."""
    for modules, known in list(_recipe_stamps.items()):
        if modules.folder == folder and all(known.get(file, stamp) == stamp for file, stamp in stamps.items()):
            return modules
    return None


def _drop_stale(files: dict[str, Path], stamps: FileStamps, is_driver: bool) -> None:
    """Remove the modules with these `files` from `sys.modules`, if any of them is out of date."""
    names = set(files)
    if is_driver:
        # What the user has imported here stays, unless it is out of date itself.
        for name in (files.keys() & sys.modules.keys()) - _imported_with.keys():
            if not _is_stale(name, files[name], {files[name]: stamps[files[name]]}):
                names.remove(name)
    # All go together, since one may hold what it took from another.
    if any(name in sys.modules and _is_stale(name, files[name], stamps) for name in names):
        for name in list(sys.modules):
            if name in names or name.partition(".")[0] in names:
                sys.modules.pop(name, None)
    for name in names:
        earlier = _imported_with.get(name, {}) if name in sys.modules else {}
        _imported_with[name] = earlier | stamps


def _forget_numba_functions() -> None:
    """Clear Numba's table of unpickled functions, which would give an earlier copy with its old globals."""
    if dispatcher := sys.modules.get("numba.core.dispatcher"):
        dispatcher.Dispatcher._memo.clear()


def _process() -> tuple[str, int]:
    """A name for this process that no other has, on any machine."""
    return _INTERPRETER, os.getpid()


def _stamp(file: Path) -> FileStamp | None:
    with suppress(OSError):
        about = file.stat()
        return FileStamp(about.st_ino, about.st_size, about.st_ctime_ns)
    return None


def _is_stale(name: str, file: Path, stamps: FileStamps) -> bool:
    """Whether an imported module is not the one in `file`, or may have read other versions of the stamped files."""
    import psutil

    if getattr(sys.modules.get(name), "__file__", None) != str(file):
        return True
    known = _imported_with.get(name, {})
    started_ns = (psutil.Process().create_time() - _CLOCK_SLACK_S) * 1e9
    for path, stamp in stamps.items():
        if path in known and known[path] != stamp:
            return True
        if path not in known and stamp is not None and stamp.changed_ns > started_ns:
            return True
    return False


def _drop_old_bytecode(file: Path) -> None:
    """Delete a module's bytecode if it may be old. Python goes by size and whole seconds, and misses a quick edit."""
    if file.suffix == ".py":
        cached = Path(importlib.util.cache_from_source(str(file)))
        with suppress(OSError):
            if cached.stat().st_mtime_ns <= file.stat().st_ctime_ns:
                cached.unlink()
