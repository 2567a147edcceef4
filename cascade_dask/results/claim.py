"""The claim on a run's folder: whether it may be resumed or replaced, and which attempt owns it."""

from __future__ import annotations

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from cascade_dask.errors import InputError, RunError, wrap_errors
from cascade_dask.results.inventory import count_files
from cascade_dask.results.records import read_run, read_summary
from cascade_dask.storage import names
from cascade_dask.storage.claim import claim_folder, names_in, not_ours
from cascade_dask.storage.contents import Contents
from cascade_dask.storage.folder import Folder, to_json
from cascade_dask.storage.guard import Place, check_entries

_ANY_AUDIT = {"audit": None}
# How the files begin whose names a user might give to something else. A summary may have been cut short or emptied.
_BEGINNINGS = {
    names.REPORT: names.REPORT_MARK,
    names.SUMMARY: rb'"format_version"|\A\W*\Z|\A\{\s*"\w*\Z',
    names.IMAGES_TABLE: rb"image\W+status\W+objects",
}


@dataclass
class Claim:
    """One attempt's hold on a folder.

    `token` names this attempt, and `run_id` is the token of the run's first attempt.
    `inputs` are the local files and folders that the run reads.
    """

    folder: Folder
    identity: dict[str, Any]
    token: str
    run_id: str
    inputs: Sequence[str] = ()
    has_begun: bool = False

    @property
    def is_new(self) -> bool:
        return self.run_id == self.token

    @property
    def is_cohort(self) -> bool:
        return "cohort" in self.identity

    def confirm(self) -> None:
        """Stop if a later attempt has taken the folder, as it can on object storage, which has no locks."""
        record = self.folder.read_json(names.RUN)
        if not record or record.get("attempt") != self.token:
            raise RunError(f"another run has taken over {self.folder}, so this one has stopped")

    def begin(self) -> None:
        """Take the folder for this attempt. A new run removes the files of the one before, its summary first.

        A cohort's tables go in any case, since it must not look finished until its last image is done.
        """
        if self.has_begun:
            return
        if not self.is_new:
            _check_own_names(self.folder, self.is_cohort)
        self.has_begun = True
        with wrap_errors(f"{self.folder} cannot be written to"):
            if self.is_cohort:
                for name in (names.SUMMARY, names.IMAGES_TABLE, names.REPORT):
                    self.folder.remove(name)
            if self.is_new:
                self._remove_earlier_run()
            record = {"format_version": names.FORMAT_VERSION, "run": self.run_id, "attempt": self.token}
            self.folder.write_json(names.RUN, {**record, "identity": self.identity, "inputs": self.inputs})

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Write the summary of a run on one image, with a count of its files, and clear the journal."""
        self.confirm()
        self.folder.write_json(names.SUMMARY, {**summary, "files": count_files(self.folder, summary)})
        self.clear_journal()

    def clear_journal(self) -> None:
        """Remove the journal's own files."""
        self.folder.remove(names.JOURNAL)

    def _remove_earlier_run(self) -> None:
        if self.is_cohort:
            for member in _members(self.folder):
                for name in (*names.PRODUCTS, names.RUN):
                    member.remove(name)
        for name in names.PRODUCTS:
            self.folder.remove(name)


@contextmanager
def claim(folder: Folder, identity: Mapping[str, Any], inputs: Sequence[Place], overwrite: bool) -> Iterator[Claim]:
    """Check that `folder` is empty or holds this run, and lock it. Nothing is changed until `begin`."""
    is_cohort = "cohort" in identity
    plain_identity = json.loads(to_json(identity))
    with claim_folder(folder, _own_files(is_cohort), inputs, lambda: _earlier_run(folder)) as before:
        if before:
            _check_same_run(folder, before["identity"], plain_identity, overwrite)
        if before and overwrite:
            _check_replaceable(folder, is_cohort)
        elif before and not is_cohort:
            read_summary(folder)  # A damaged one is refused before any cluster starts.
        token = uuid.uuid4().hex[:12]
        run_id = before["run"] if before and not overwrite else token
        # Each image of a cohort notes its own inputs.
        yield Claim(folder, plain_identity, token, run_id, () if is_cohort else _local_paths(inputs))


def _own_files(is_cohort: bool) -> Contents:
    return names.COHORT_FILES if is_cohort else names.RUN_FILES


def _local_paths(inputs: Sequence[Place]) -> list[str]:
    return [os.path.abspath(os.path.expanduser(place)) for place in inputs if "://" not in os.fspath(place)]


def _earlier_run(folder: Folder) -> dict[str, Any] | None:
    """The run.json of the run in `folder`, or None if it is free. One that holds other things is refused."""
    with wrap_errors(f"{folder} cannot be read"):
        present = names_in(folder)
        if names.RUN in present and names.is_run_record(folder.read_json(names.RUN, "Give a new or empty folder.")):
            return read_run(folder)
        if present and _is_member(folder):
            # When a cohort is overwritten, a user's files stay in the folders of its images.
            _check_own_names(folder, is_cohort=False)
            present = folder.own_files()
    folder.require_empty(present, "run")
    return None


def _is_member(folder: Folder) -> bool:
    """Whether `folder` is where a cohort keeps the run of an image."""
    cohort, separator, name = folder.url.rpartition(f"/{names.IMAGES}/")
    if not separator or "/" in name:
        return False
    run = Folder(cohort, folder.options).read_json(names.RUN)
    return names.is_run_record(run) and "cohort" in run["identity"]


def _members(cohort: Folder) -> Iterator[Folder]:
    """The folders of a cohort's images that hold a run."""
    for name in cohort.names(names.IMAGES):
        member = cohort.inside(f"{names.IMAGES}/{name}")
        if names.RUN in member.names() and b'"format_version"' in member.head(names.RUN):
            yield member


def _check_same_run(folder: Folder, old: dict[str, Any], new: dict[str, Any], overwrite: bool) -> None:
    if "cohort" in old and "cohort" not in new:
        raise InputError(
            f"{folder} holds a cohort. To add an image, give it with the others, which will not run again. "
            "For a run of its own, give a new folder."
        )
    if overwrite:
        return
    if "cohort" in new and "cohort" not in old:
        raise InputError(f"{folder} holds the run of one image, and these are several. Give a new folder.")
    # The audit changes no object, so one run can have any.
    if changed := _difference(old | _ANY_AUDIT, new | _ANY_AUDIT):
        raise InputError(
            f"{folder} holds another run: {changed}. Give a new folder, or overwrite (--overwrite) to replace it."
        )


def _difference(old: Any, new: Any, where: str = "") -> str | None:
    """The first difference between two identities, in words, or None. `where` names the part that is compared."""
    if isinstance(old, dict) and isinstance(new, dict):
        parts = {key: (old.get(key), new.get(key)) for key in {**new, **old}}
    elif isinstance(old, list) and isinstance(new, list) and any(isinstance(item, dict) for item in old):
        if len(old) != len(new):
            return f"its{where} count is {len(old)}, not {len(new)}"
        parts = dict(enumerate(zip(old, new, strict=True)))
    elif to_json(old) == to_json(new):
        return None
    elif where.endswith("content"):  # A hash, which would tell the user nothing.
        return f"its{where} differs"
    else:
        return f"its{where} is {old!r}, not {new!r}"
    for key, (old_part, new_part) in parts.items():
        if found := _difference(old_part, new_part, f"{where} {key}"):
            return found
    return None


def _check_replaceable(folder: Folder, is_cohort: bool) -> None:
    """Refuse to overwrite a run, or a cohort's runs, if a user's file would go with it."""
    _check_own_names(folder, is_cohort)
    with wrap_errors(f"{folder} cannot be read"):
        if folder.head(names.CALIBRATION) and b'"gates"' not in folder.read(names.CALIBRATION):
            raise not_ours(folder, names.CALIBRATION)
    if is_cohort:
        for member in _members(folder):
            _check_replaceable(member, is_cohort=False)


def _check_own_names(folder: Folder, is_cohort: bool) -> None:
    """Refuse a folder where something of a user's has a name that the run will write."""
    with wrap_errors(f"{folder} cannot be read"):
        if folder.is_local:
            check_entries(folder.url, _own_files(is_cohort))
        for name, beginning in _BEGINNINGS.items():
            if name == names.IMAGES_TABLE and not is_cohort:
                continue
            if (head := folder.head(name)) and not re.search(beginning, head):
                raise not_ours(folder, name)
