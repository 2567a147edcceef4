"""A sparse OME-Zarr of 10¹⁵ voxels. It shows that cost follows the work, and says nothing of detection.

Each object of 3³ voxels is painted at full brightness into every level, though the coarsest is reduced 512 times along
each axis, where no real object of that size would show.
"""

from scenes import planted

import cascade_dask as cd
from benchmarks.common import WORKERS, command, peak_memory, report, scratch, timed

RECIPE = "".join(f'[[stage]]\nlevel = {level}\ndetector = {{ kind = "intensity" }}\n' for level in (2, 1, 0))


def main():
    for count in (5, 1000):
        with scratch() as folder:
            image, recipe, out = folder / "huge.zarr", folder / "recipe.toml", folder / "out"
            centres = planted(image, count)
            recipe.write_text(RECIPE)
            seconds, driver, _ = peak_memory("run", recipe, image, "-o", out, "--workers", WORKERS)
            right = cd.open_result(out).objects[["z", "y", "x"]].values.tolist() == sorted(centres.tolist())
            figure = f"{seconds:.1f} s, driver {driver / 1e6:.0f} MB, all reached: {right}"
            measure = f"scaling alone: {count} objects painted into every level, two gates"
            report(measure, figure, "60 s, 1 GB", right and seconds <= 60 and driver < 1e9)
            if count == 1000:
                look(image, recipe, out, tuple(slice(n - 32, n + 32) for n in centres[0]))


def look(image, recipe, out, box):
    for name, action in {
        "info": lambda: command("info", image),
        "plan": lambda: command("plan", recipe, image),
        "a block of image[0]": lambda: cd.open_image(image)[0][box].compute(),
        "a block of result.labels": lambda: cd.open_result(out).labels[box].compute(),
    }.items():
        seconds = timed(action)[0]
        report(name, f"{seconds:.2f} s", "2 s", seconds <= 2)
