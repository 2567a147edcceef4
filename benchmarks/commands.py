"""Every command, as a new process and as a call in a running one, on a small and a large image."""

import itertools
import shutil
import warnings

import pandas as pd

import cascade_dask as cd
from benchmarks.common import command, keep, report, scratch, timed
from cascade_dask.demo.volume import write_volume

IMAGES = {"small": ((50, 300, 290), 12), "large": ((270, 1500, 1400), 2000)}
FINE = '[[stage]]\nthreshold = 60\nmin_size = 100\ndetector = { kind = "blob", diameter = 12 }\n'
GATE = '[[stage]]\nlevel = 2\nthreshold = 330\ndetector = { kind = "intensity" }\n'
COHORT = 20


def uses(folder):
    """For each use, its arguments and its call. Both are given a new path to write to."""
    image, fine, recipe, found, points = (folder / n for n in ("a.zarr", "fine.toml", "both.toml", "found", "a.csv"))
    quiet, taught = {"progress": False}, {"diameter": 12, "region": "z=0:64,y=0:300,x=0:300", "levels": 0}
    flags = [part for key, value in taught.items() for part in (f"--{key}", value)]
    yield "info", lambda _: ["info", image], lambda _: cd.open_image(image).describe()
    yield "plan", lambda _: ["plan", recipe, image], lambda _: cd.plan(recipe, image)
    yield "run", lambda out: ["run", recipe, image, "-o", out], lambda out: cd.run(recipe, image, out, **quiet)
    yield "run, dense", lambda out: ["run", fine, image, "-o", out], lambda out: cd.run(fine, image, out, **quiet)
    yield (
        "run, finished",
        lambda _: ["run", recipe, image, "-o", found],
        lambda _: cd.run(recipe, image, found, **quiet),
    )
    yield (
        "calibrate",
        lambda out: ["calibrate", fine, image, "-o", out],
        lambda _: cd.calibrate(fine, image, **quiet),
    )
    yield "status", lambda _: ["status", found], lambda _: cd.status(found)
    yield "report", lambda out: ["report", found, "-o", out], lambda out: cd.write_report(found, out)
    for to, suffix in (("csv", ".csv"), ("qupath", ".json"), ("neuroglancer", ""), ("coco", ".json")):
        yield (
            f"export, {to}",
            lambda out, to=to, suffix=suffix: ["export", found, "--to", to, "-o", f"{out}{suffix}"],
            lambda out, to=to, suffix=suffix: cd.export_objects(found, to, f"{out}{suffix}"),
        )
    for name, truth in (("points", points), ("a run", found)):
        yield (
            f"evaluate, {name}",
            lambda _, truth=truth: ["evaluate", found, "--truth", truth],
            lambda _, truth=truth: cd.evaluate(found, truth),
        )
    yield "pyramid", lambda out: ["pyramid", image, "-o", out], lambda out: cd.write_pyramid(image, out, **quiet)
    yield (
        "train forest",
        lambda out: ["train", "forest", image, points, "-o", out, *flags],
        lambda out: cd.train("forest", image, points, out, **taught, **quiet),
    )


def main():
    warnings.simplefilter("ignore", cd.CascadeWarning)
    for size, (shape, count) in IMAGES.items():
        with scratch() as folder:
            outs = (folder / f"out-{number}" for number in itertools.count())
            centres = write_volume(folder / "a.zarr", shape, count, seed=8)
            pd.DataFrame(centres, columns=list("zyx")).to_csv(folder / "a.csv")
            (folder / "fine.toml").write_text(FINE)
            (folder / "both.toml").write_text(GATE + FINE)
            found = cd.run(folder / "both.toml", folder / "a.zarr", folder / "found", progress=False)
            report(f"{size}, recall", f"{cd.evaluate(found, centres).objects.recall:.3f} of {count:,} somas")
            for name, arguments, call in uses(folder):
                seconds = timed(lambda: command(*arguments(next(outs))))[0], timed(lambda: call(next(outs)))[0]  # noqa: B023
                report(f"{size}, {name}", "{:.2f} s as a command, {:.2f} s as a call".format(*seconds))
                keep(size, name, seconds)
            if size == "small":
                copies = [folder / f"copy-{number}.zarr" for number in range(COHORT)]
                for copy in copies:
                    shutil.copytree(folder / "a.zarr", copy)
                seconds = timed(lambda: command("run", folder / "both.toml", *copies, "-o", next(outs)))[0]  # noqa: B023
                report(f"a cohort of {COHORT} small images", f"{seconds:.2f} s as a command")
