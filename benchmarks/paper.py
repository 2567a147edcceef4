"""Table 3 of Athey, Sawmya and Shavit: a single level, their cascade and ours, on each of their five experiments.

`python -m benchmarks.paper [WORD ...]` runs only the rows whose name holds every word.
"""

import itertools
import os
import statistics
import sys
from pathlib import Path

import zarr

import cascade_dask as cd
from benchmarks.common import figures, keep, real_data, report, results, scratch, share_allocator, timed, warm_client
from benchmarks.paper_cases import CASES, Bench
from benchmarks.paper_table import TARGET, ceiling, meets, plot, rate, speed_up, table
from cascade_dask.geometry import Box

REPEATS, SHORT_SECONDS = 3, 5


def main(words=()):
    share_allocator()
    out, data = results(), real_data()
    names = {f"{experiment}, {kind}": make for (experiment, kind), make in CASES.items() if data or kind == "synthetic"}
    chosen = [name for name in names if all(word in name for word in words)]
    if not chosen:
        sys.exit(f"no row holds {' and '.join(words)}; the rows are: {'; '.join(names)}")
    with scratch() as spare, warm_client() as client:
        client.run(exec, "import segmentation_models_pytorch", {})
        for name in chosen:
            with scratch() as folder:
                bench = Bench(client, data, Path(os.environ.get("CASCADE_DASK_MODELS", spare)), folder)
                keep("paper", name, row := measure(bench, names[name](bench)))
            recalls = " against ".join(rate(row["ways"][way]["recall"]) for way in ("ours", "paper's cascade"))
            figure = f"{speed_up(row):.2f}× the paper's cascade, recall {recalls}; its blocks allow {ceiling(row):.1f}×"
            report(name, figure, f"{TARGET}× at no lower recall", meets(row))
    rows = {name: row for name in names if (row := figures()["paper"].get(name))}
    (out / "paper.md").write_text(text := table(rows), encoding="utf-8")
    plot(rows, out / "paper.png")
    print(f"\n{text}\nThe figures, the table and its plot are in {out}")


def measure(bench, case):
    folders = (bench.folder / f"run-{number}" for number in itertools.count())

    def run(cascade, **options):
        return cd.run(cascade, case.image, next(folders), client=bench.client, progress=False, **options)

    ways, found = case.ways(), {}
    # Kernels compile and libraries load here, so that the first way does not pay for the others.
    run(ways["paper's cascade"], region=dict.fromkeys(case.image.axes, (0, 1)))
    seconds = {way: [] for way in ways}
    for repeat, (way, cascade) in itertools.product(range(REPEATS), ways.items()):
        if not repeat or seconds[way][0] < SHORT_SECONDS:
            taken, found[way] = timed(lambda cascade=cascade: run(cascade))
            seconds[way].append(taken)
    single, measured = found["single level"], {}
    for way, result in found.items():
        measured[way] = {"seconds": statistics.median(seconds[way]), **calls(result.summary)}
        if case.truth is not None or result is not single:
            scores = cd.evaluate(result, single if case.truth is None else case.truth, **case.scoring)
            measured[way] |= getattr(scores, case.unit).to_dict()
    return {"shape": case.image.levels[0].shape, "floor": floor(single), "ways": measured}


def calls(summary):
    """The calls at each level. The audit's are calls of the last stage too."""
    audit = sum((summary["audit"] or {}).get(key, 0) for key in ("blocks", "blocks_followed", "accepted_blocks"))
    counts = [[stage["level"], stage["blocks_run"]] for stage in summary["stages"]]
    counts[-1][1] += audit
    return {"calls": counts, "audit": audit, "stage_seconds": [stage["seconds"] for stage in summary["stages"]]}


def floor(result):
    """How many blocks hold a voxel of an object."""
    block, labels = result.summary["stages"][-1]["block"], zarr.open_array(f"{result.path}/labels.ome.zarr/0", mode="r")
    corners = (result.objects[[f"{axis}_{end}" for axis in result.axes]].to_numpy() for end in ("min", "max"))
    spans = {Box(tuple(lo), tuple(hi)).cells(block) for lo, hi in zip(*(c.tolist() for c in corners), strict=True)}
    near = {cell.scale(block) for span in spans for cell in span.tiles((1,) * len(block))}
    return sum(bool(labels[box.slices].any()) for box in near)


if __name__ == "__main__":
    main(sys.argv[1:])
