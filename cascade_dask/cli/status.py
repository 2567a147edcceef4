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
        again = (
            "Run it again without --until to go on."
            if "--until" in found["step"]
            else "Run the same command again to resume."
        )
        print(found.get("error") or "", again, sep="\n")


def _line(found: dict[str, Any]) -> str:
    if found["state"] == "finished":
        return f"finished: {found['objects']:,} objects in {found['seconds']:.1f} s"
    counts = f"{found['done']:,} of {found['total']:,} {found['unit']}" if found.get("total") else ""
    note = found.get("note") or ""
    return f"{found['state']}: " + ", ".join(filter(None, [found["step"], counts * (counts not in note), note]))
