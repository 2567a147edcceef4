"""All that a target and its arguments consist of, as a digest and as a list of files."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cascade_dask.detectors.fingerprint import objects, paths
from cascade_dask.detectors.fingerprint.modules import UserModule, is_library, library_version, locate, parsed
from cascade_dask.detectors.fingerprint.objects import Buffer
from cascade_dask.detectors.fingerprint.walk import Walk
from cascade_dask.errors import redact
from cascade_dask.image.checksums import checksum

# An array that is not in one piece is copied this many bytes at a time.
_PIECE_BYTES = 2**24


def dependencies_of(target: Any, args: Mapping[str, Any] | None = None, in_eval_mode: bool = False) -> Dependencies:
    """All that `target` and its `args` consist of.

    `in_eval_mode` says that a network will run in eval mode, so that its present mode does not count.
    """
    importlib.invalidate_caches()
    args = args or {}
    root = target, {key: args[key] for key in sorted(args, key=str)}
    walk = Walk(set(), set(), in_eval_mode)
    walk.visit(root)
    # Only now is it known what the code does with each name. What it adds to and never reads decides nothing.
    tallies = walk.added_to - walk.read
    if tallies or walk.changed:
        walk = Walk(tallies, walk.changed, in_eval_mode)
        walk.visit(root)
    return Dependencies(walk, {os.fspath(value) for value in args.values() if isinstance(value, str | Path)})


def dependencies_of_class(detector: type, fields: Mapping[str, Any]) -> Dependencies:
    """All that another package's detector consists of: its class and the values of its `fields`."""
    found = dependencies_of(detector, fields)
    classes = [base for base in detector.__mro__ if objects.is_detector_dataclass(base)]
    for package in sorted({base.__module__.partition(".")[0] for base in classes} - {"cascade_dask"}):
        file = locate(package, None)
        if file is not None and is_library(str(file)):
            found.add_package(package, file, [base.__name__ for base in classes])
    return found


class Dependencies:
    """What a `walk` has found. `arguments` are the texts and paths that the user gave in `args`."""

    def __init__(self, walk: Walk, arguments: set[str]) -> None:
        self.walk = walk
        self._arguments = arguments
        self._packages: list[Path] = []

    def add_package(self, name: str, file: Path, class_names: Iterable[str]) -> None:
        """Count all the files of an installed package, whose top module is `file`, and not only its version."""
        self.walk.modules.own[name] = UserModule(file, parsed(file.read_bytes()))
        self.walk.entry_names.update(class_names)
        self._packages.append(file.parent if file.stem == "__init__" else file)

    def digest(self) -> str:
        """A digest of the code, the values, the libraries' versions and the files' contents."""
        modules = self.walk.modules
        total = xxhash.xxh3_128()
        for token in self.walk.tokens:
            text = str(list(_checksums(token))) if isinstance(token, Buffer) else token
            total.update(text.encode(errors="surrogatepass") + b"\0")
        sources = sorted((name, module.source.digest) for name, module in modules.own.items())
        versions = sorted((name, version) for name in modules.libraries if (version := library_version(name)))
        contents = {path: tuple(paths.content(path)) for path in {path for _, path in self._named}}
        files = sorted({(text, contents[path]) for text, path in self._named if contents[path]})
        total.update(ascii([sources, versions, files]).encode())
        for package in self._packages:
            total.update(paths.path_digest(package).encode())
        return total.hexdigest()

    def files(self) -> list[str]:
        """Module files, the files that the code or its values name, and the folders and URLs in `args`."""
        found = [target.file for target in self.walk.targets if target.file]
        found += [module.file for module in self.walk.modules.own.values()]
        found += [path for text, path in self._named if text in self._arguments]
        urls = [redact(text) for text in self._arguments if "://" in text]
        return sorted({*map(str, [*found, *self.data_files()]), *urls})

    def data_files(self) -> list[Path]:
        """The files that the code or its values name, and those of the packages that count whole."""
        places = [path for _, path in self._named] + self._packages
        return [file for place in places for file in paths.files_in(place)]

    @cached_property
    def _named(self) -> list[tuple[str, Path]]:
        """The files and folders that the code may read, each with the text that names it."""
        walk = self.walk
        modules = [module.source.tree for module in walk.modules.own.values()]
        modules += [parsed(target.source).tree for target in walk.targets if target.travels]
        mentions = paths.Mentions([*walk.trees, *paths.reachable(modules, walk.entry_names)])
        passive_names = mentions.passive_names - walk.read_unseen
        texts = [*mentions.literals(), *((text, name in passive_names) for text, name in walk.texts)]
        read = {text for text, is_passive in texts if not is_passive}
        folders = {Path.cwd(), *walk.folders, *(module.file.parent for module in walk.modules.own.values())}
        named = paths.named_paths(read, {text for text, _ in texts}, folders)
        # A run's folder that the code names is most likely the one that is being written.
        return [(text, path) for text, path in named if text in self._arguments or not paths.is_run(path)]


def _checksums(buffer: Buffer) -> Iterator[int]:
    array = np.asarray(buffer.array)
    if array.size and array.itemsize:
        size = max(_PIECE_BYTES // array.itemsize, 1)
        values = array.reshape(-1) if array.flags.c_contiguous else array.flat
        yield from (checksum(values[start : start + size]) for start in range(0, array.size, size))
