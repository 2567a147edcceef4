"""Runs recorded layers, each on just the box that the later ones need."""

from __future__ import annotations

import functools
from collections import Counter

from torch import Tensor

from cascade_dask.detectors.torch.graph.layers import Part
from cascade_dask.detectors.torch.graph.record import Node
from cascade_dask.geometry import Box, Shape

_WINDOWS_KEPT = 256
"""A volume has up to 27 kinds of block: those inside, and those at each face, edge and corner."""

Windows = dict[Node, tuple[Box, list[Box]]]
"""For each node, the box of its output that is computed, and the box of each input that this takes."""


class Graph:
    """`nodes` in the order that they run. The first is the input, and the last gives the output."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        self._uses = Counter(source for node in nodes for source in node.inputs)
        self._windows = functools.lru_cache(_WINDOWS_KEPT)(functools.partial(windows_for, nodes))

    def run(self, values: Tensor, extents: tuple[Shape, ...], keep: Box) -> Tensor:
        """The box `keep` of the output. `extents` are those of a recording for the shape of `values`."""
        windows = self._windows(extents, keep)
        first, *layers = self._nodes
        held = {first: Part(values, Box.of(extents[0]))}
        uses_left = self._uses.copy()
        for node in layers:
            assert node.layer is not None
            box, needs = windows[node]
            inputs = [held[source].cut(needed) for source, needed in zip(node.inputs, needs, strict=True)]
            if node.layer.writes_input and not self._is_private(node.inputs[0]):
                inputs[0] = inputs[0]._replace(values=inputs[0].values.clone())
            held[node] = Part(node.layer.run(inputs, box), box)
            for source in node.inputs:
                uses_left[source] -= 1
                if not uses_left[source]:
                    del held[source]
        return held[self._nodes[-1]].cut(keep).values

    def _is_private(self, node: Node) -> bool:
        """Whether only one layer reads the memory of this node's output."""
        return self._uses[node] == 1 and node.layer is not None and node.layer.owns_output


def windows_for(nodes: list[Node], extents: tuple[Shape, ...], keep: Box) -> Windows:
    """Work back from the output. A node computes the box around all that its users need."""
    wanted = {nodes[-1]: keep}
    windows: Windows = {}
    for node in reversed(nodes[1:]):
        assert node.layer is not None
        needs = [node.layer.needs(wanted[node], extents[source.tensor]) for source in node.inputs]
        windows[node] = wanted[node], needs
        for source, needed in zip(node.inputs, needs, strict=True):
            wanted[source] = needed.union(wanted.get(source, needed))
    return windows
