"""A set of blocks behaves as Python's set of their ids does."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cascade_dask.geometry import Box, Grid
from cascade_dask.geometry.blocks import BlockSet, Tiling


@st.composite
def tilings(draw):
    ndim = draw(st.integers(1, 3))
    extent, cell, per_group = (draw(st.tuples(*[st.integers(1, most)] * ndim)) for most in (20, 4, 5))
    return Tiling(Grid(extent, cell), per_group, (1,) * ndim)


def as_blocks(tiling, ids):
    return BlockSet.of(tiling, np.array(list(ids), np.int64))


@settings(max_examples=80)
@given(tilings(), st.data())
def test_set_operations(tiling, data):
    a, b = (data.draw(st.sets(st.integers(0, tiling.blocks.count - 1))) for _ in range(2))
    first, second = as_blocks(tiling, a), as_blocks(tiling, b)
    for found, wanted in ((first - second, a - b), (first & second, a & b), (first, a)):
        assert found.ids().tolist() == sorted(wanted)
        assert (len(found), bool(found)) == (len(wanted), bool(wanted))
        assert BlockSet.unpacked(tiling, found.packed()) == found
    assert set(np.flatnonzero(first.holds(np.arange(tiling.blocks.count)))) == a
    first.add(second)
    assert first.ids().tolist() == sorted(a | b)
    assert second.ids().tolist() == sorted(b)


@settings(max_examples=80)
@given(tilings(), st.data())
def test_bounds_and_samples(tiling, data):
    ids = sorted(data.draw(st.sets(st.integers(0, tiling.blocks.count - 1), min_size=1)))
    blocks = as_blocks(tiling, ids)
    indices = tiling.blocks.indices(np.array(ids))
    assert blocks.bounds() == Box.between(indices.min(axis=0), indices.max(axis=0) + 1)
    count = data.draw(st.integers(0, len(ids)))
    drawn = set(blocks.sample(count, np.random.default_rng(0)).tolist())
    assert len(drawn) == count and drawn <= set(ids)


@settings(max_examples=80)
@given(tilings(), st.data())
def test_covering_takes_the_blocks_that_meet_a_box(tiling, data):
    lo = [data.draw(st.integers(0, side - 1)) for side in tiling.blocks.extent]
    hi = [data.draw(st.integers(first + 1, side)) for first, side in zip(lo, tiling.blocks.extent, strict=True)]
    inside = np.zeros(tiling.blocks.extent, bool)
    inside[*map(slice, lo, hi)] = True
    wanted = [block for block in range(tiling.blocks.count) if inside[tiling.blocks.box(block).slices].any()]
    assert BlockSet.covering(tiling, Box.between(lo, hi)).ids().tolist() == wanted


def test_a_petavoxel_costs_only_its_flagged_groups():
    tiling = Tiling(Grid((10**5,) * 3, (8,) * 3), (16,) * 3, (1,) * 3)
    ids = [0, 10**9, tiling.blocks.count - 1]
    blocks = as_blocks(tiling, ids)
    assert len(blocks.packed()) == 3
    assert BlockSet.unpacked(tiling, blocks.packed()).ids().tolist() == ids
