"""The command `status`."""

from typing import Any

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json


def status(
    out: o.RunFolder,
    storage: o.Storage = None,
    as_json: o.Json = False,
) -> None:
    """Show how far a run has come, from any machine that can read its folder."""
    import cascade_dask as cd

    found = cd.status(out, storage_options=o.storage_options(storage))
    if as_json:
        print_json(found)
        return
    print(_line(found))
    if found.get("current"):
        print(f"  {_line(found['current'])}")
    if found["state"] not in ("running", "finished"):
        if "stopped_before" in found:
            advice = "Run it again without --until to go on."
        else:
            advice = "Run the same command again to resume."
        print(found.get("error") or "", advice, sep="\n")


def _line(found: dict[str, Any]) -> str:
    """A status in one line."""
    if found["state"] == "finished":
        return f"finished: {found['objects']:,} objects in {found['seconds']:.1f} s"
    parts = [found["step"]]
    note = found.get("note")
    if found.get("total"):
        counts = f"{found['done']:,} of {found['total']:,} {found['unit']}"
        # The note of a finished step may begin with the same counts.
        if not note or counts not in note:
            parts.append(counts)
    if note:
        parts.append(note)
    return f"{found['state']}: {', '.join(parts)}"
