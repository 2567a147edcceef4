"""The recipes for the paper's data sets load, and pick its levels and thresholds."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import cascade_dask as cd
from cascade_dask.engine.stages import resolve_stages

RECIPES = Path(__file__).parents[2] / "deploy/recipes/paper"
# The detector, Table 2's least sizes, Table 1's voxels in micrometres, and how many finer levels are stored.
PAPER = {
    "ca1-somas": ("ilastik", [1000, 50], [(1.6, 1.6, 1.6), (0.8, 0.8, 0.8)], 3),
    "fmost-somas": ("ilastik", [20, 5], [(100, 3.5, 3.5), (1, 3.5, 3.5)], 0),
    "c-elegans-mitochondria": ("unet", [36, 10], [(0.03, 0.032, 0.032), (0.03, 0.016, 0.016)], 1),
    "hela-nucleus": ("unet", [1000, 250], [(0.0518, 0.064, 0.064), (0.0259, 0.032, 0.032)], 3),
    "camelyon-tissue": ("tissue", [0, 0], [(2, 2), (1, 1)], 2),
}


def test_each_recipe_says_that_it_was_not_run():
    assert {file.stem for file in RECIPES.iterdir() if file.read_text().startswith("# NOT RUN HERE")} == set(PAPER)


@pytest.mark.parametrize("name", PAPER)
def test_a_recipe_picks_the_papers_levels_and_thresholds(name, tmp_path):
    kind, least, voxels, finer = PAPER[name]
    recipe = Path(shutil.copy(RECIPES / f"{name}.toml", tmp_path))
    for stage in tomllib.loads(recipe.read_text())["stage"]:
        if model := stage["detector"].get("path"):
            (tmp_path / model).touch()
    cascade = cd.load_cascade(recipe)
    step = np.divide(*voxels).round().astype(int)
    factors = [step**level for level in range(finer + 2)]
    image = cd.open_image(
        [np.zeros(4 * factors[-1] // factor, np.uint8) for factor in factors],
        axes="zyx"[-len(step) :],
        voxel_size=[(voxels[1] / factors[finer] * factor).tolist() for factor in factors],
    )
    stages = resolve_stages(cascade, image)
    assert (cascade.rule, {stage.detector.kind for stage in cascade.stages}) == ("chunk", {kind})
    assert [stage.min_size for stage in stages] == least
    np.testing.assert_allclose([stage.level.voxel_size for stage in stages], voxels)
