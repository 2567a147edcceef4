"""The command `demo`."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument

from cascade_dask.cli import options as o
from cascade_dask.cli.output import print_json, print_table


def demo(
    out: Annotated[Path | None, Argument(help="Keep the image, the recipe and both results here.")] = None,
    workers: o.Workers = None,
    as_json: o.Json = False,
) -> None:
    """Find known somas in a made-up volume, densely and by cascade. Takes about a minute."""
    from cascade_dask.demo.comparison import compare

    with tempfile.TemporaryDirectory(prefix="cascade-dask-demo-") as scratch:
        runs = compare(out or Path(scratch), workers, lambda text: print(text, file=sys.stderr))
    if as_json:
        print_json(runs)
        return
    print()
    rows = []
    for name, run in runs.items():
        counts = [run["gate_calls"], run["fine_calls"], run["objects"]]
        rows.append([name, f"{run['seconds']:.1f}", *counts, f"{run['recall']:.2f}", f"{run['precision']:.2f}"])
    print_table(["", "seconds", "gate calls", "U-Net calls", "objects", "recall", "precision"], rows)
    ratio = runs["dense"]["seconds"] / runs["cascade"]["seconds"]
    print(f"\nThe cascade was {ratio:.1f} times as fast, start-up included.")
    if out:
        print(f"To run it yourself: cascade-dask run {out / 'recipe.toml'} {out / 'volume.ome.zarr'} -o {out / 'mine'}")
