"""Who may write to an output folder."""

from __future__ import annotations

import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from cascade_dask.errors import InputError, RunError, blame
from cascade_dask.results import names
from cascade_dask.results.folder import Folder, to_json
from cascade_dask.results.journal import Journal

_ANY_AUDIT = {"audit": None}


@dataclass
class Claim:
    """One attempt's hold on a folder. `run_id` is the token of the run's first attempt."""

    folder: Folder
    identity: dict[str, Any]
    token: str
    run_id: str
    has_begun: bool = False

    @property
    def is_new(self) -> bool:
        return self.run_id == self.token

    @property
    def journal(self) -> Journal:
        """Named for the run, so that late tasks of an overwritten run cannot add to it."""
        return Journal(self.folder, f"{names.JOURNAL}/{self.run_id}")

    def confirm(self) -> None:
        """Object storage has no locks. There the latest attempt owns the folder, and earlier ones stop."""
        if (self.folder.read_json(names.RUN) or {}).get("attempt") != self.token:
            raise RunError(f"another run has taken over {self.folder}, so this one has stopped")

    def begin(self) -> None:
        """Own the folder. A new run first removes the files of the one before, its summary first."""
        if self.has_begun:
            return
        self.has_begun = True
        with blame(f"{self.folder} cannot be written to"):
            for name in names.PRODUCTS if self.is_new else ():
                self.folder.remove(name)
            record = {"format_version": names.FORMAT_VERSION, "run": self.run_id, "attempt": self.token}
            self.folder.write_json(names.RUN, {**record, "identity": self.identity})


@contextmanager
def claim(folder: Folder, identity: dict[str, Any], inputs: Sequence[str], overwrite: bool) -> Iterator[Claim]:
    """Check that `folder` is empty or holds this run, and lock it. Nothing is changed until `begin`."""
    _keep_apart(folder, inputs)
    identity = json.loads(to_json(identity))
    with _locked(folder):
        with blame(f"{folder} cannot be read"):
            present = [name for name in folder.names() if name not in (names.LOCK, ".DS_Store", "Thumbs.db")]
            before = folder.read_json(names.RUN) if names.RUN in present else None
        if present and not (isinstance(before, dict) and "attempt" in before and "identity" in before):
            raise InputError(
                f"{folder} holds {', '.join(present[:3])}{', …' * (len(present) > 3)}, and no run. "
                "Give a new or empty folder."
            )
        if before and "cohort" in before["identity"] and "cohort" not in identity:
            raise InputError(
                f"{folder} holds a cohort. To add an image, give it with the others, which will not run again. "
                "For a run of its own, give a new folder."
            )
        if before and not overwrite and "cohort" in identity and "cohort" not in before["identity"]:
            raise InputError(f"{folder} holds the run of one image, and these are several. Give a new folder.")
        # The audit changes no object, so one run can have any.
        if (
            before
            and not overwrite
            and (changed := _difference(before["identity"] | _ANY_AUDIT, identity | _ANY_AUDIT))
        ):
            raise InputError(
                f"{folder} holds another run: {changed}. Give a new folder, or overwrite (--overwrite) to replace it."
            )
        token = uuid.uuid4().hex[:12]
        yield Claim(folder, identity, token, token if overwrite or not before else before["run"])


def _difference(old: Any, new: Any, where: str = "") -> str | None:
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(f"{where} {key}", old.get(key), new.get(key)) for key in {**new, **old}]
    elif isinstance(old, list) and isinstance(new, list) and any(isinstance(item, dict) for item in old):
        if len(old) != len(new):
            return f"its{where} count is {len(old)}, not {len(new)}"
        pairs = [(f"{where} {i}", a, b) for i, (a, b) in enumerate(zip(old, new, strict=True))]
    elif to_json(old) == to_json(new):
        return None
    else:
        return f"its{where} differs" if where.endswith("content") else f"its{where} is {old!r}, not {new!r}"
    return next(filter(None, (_difference(a, b, key) for key, a, b in pairs)), None)


def _keep_apart(folder: Folder, inputs: Sequence[str]) -> None:
    out = PurePosixPath(str(folder))
    for location in inputs:
        source = PurePosixPath(location if "://" in location else os.path.realpath(location))
        if out.is_relative_to(source):
            raise InputError(f"the output {folder} lies inside the input {location}. Give a folder outside it.")
        if any(source.is_relative_to(out / name) for name in names.PRODUCTS):
            raise InputError(f"the input {location} would be replaced by this run's output. Give another folder.")


@contextmanager
def _locked(folder: Folder) -> Iterator[None]:
    """The system frees the lock when its process dies. A folder that gained nothing is left as it was."""
    if not folder.is_local:
        yield
        return
    import filelock

    root = Path(folder.url)
    if root.exists() and not root.is_dir():
        raise InputError(f"the output {folder} is a file, but must be a folder")
    existed, lock = root.exists(), filelock.FileLock(root / names.LOCK, thread_local=False)
    with blame(f"{folder} cannot be written to"):
        root.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"{folder} is in use by a run that is still going") from None
        except NotImplementedError:
            pass  # Some parallel file systems have no locks, and are treated like object storage.
    try:
        yield
    finally:
        with suppress(OSError):
            (root / names.LOCK).unlink()
        lock.release()
        with suppress(OSError):
            if not existed:
                root.rmdir()  # Only if it is empty.
