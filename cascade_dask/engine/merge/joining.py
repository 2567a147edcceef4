"""The tasks that merge a stage's fragments into objects, on the way up the tree.

A node closes the objects that end within it, and passes up only its open pieces and its border. A border has a row
for each fragment that reaches a leaf outside the node. Besides the fragment's own columns, a row has its open
`piece`, and the `low_leaf` and `high_leaf` between which all the leaves that it reaches lie.
"""

from __future__ import annotations

import numpy as np

from cascade_dask.engine.fragment_pages import no_fragments
from cascade_dask.engine.layout import StagePlan
from cascade_dask.engine.merge.files import Merge, Node, NodeResult
from cascade_dask.engine.merge.leaves import NO_LEAF, LeafInput
from cascade_dask.engine.restriction import wanted
from cascade_dask.geometry import Ints
from cascade_dask.geometry.blocks import BlockSet
from cascade_dask.image import Array
from cascade_dask.objects import Fragments, Pieces, components
from cascade_dask.objects.columns import Table
from cascade_dask.objects.pieces import IS_CUT, IS_REPORTED, IS_WANTED
from cascade_dask.objects.raster import equal_pairs

GEOMETRY = "geometry."
"""The prefix, in a leaf's file, of its fragments without their measures."""

_BORDER = "border."
_PIECE_BITS = 32
"""Two numbers of this many bits, such as a leaf and one of its pieces, are packed into one integer."""


def leaf_fragments(merge: Merge, leaf: Node, given: LeafInput) -> Fragments:
    """A leaf's fragments, from the journal."""
    stage, cells = merge.stage_plan.stage, given.near.cells
    empty = no_fragments(merge.stage_plan)
    parts = [empty]
    for page in merge.records.read_fragments(stage.object_kind.fragment_type, given.records, given.lo, given.hi):
        cell = cells.ids(stage.raster.points(page.start) // cells.cell)
        parts.append(page.take(given.near.leaves(cell) == leaf.first))
    return empty.join(parts)


def merge_leaf(merge: Merge, leaf: Node, given: LeafInput) -> NodeResult:
    """Merge the fragments of a leaf."""
    plan, kind = merge.stage_plan, merge.stage_plan.stage.object_kind
    fragments = leaf_fragments(merge, leaf, given)
    pieces = _with_flags(plan, fragments, kind.pieces(fragments, plan.tiling, given.groups), given)
    row, cell = kind.reached(fragments, given.near.cells)
    reached = given.near.leaves(cell)
    is_other = (reached != NO_LEAF) & (reached != leaf.first)
    row, reached = row[is_other], reached[is_other]
    low, high = np.full((2, len(fragments)), leaf.first)
    np.minimum.at(low, row, reached)
    np.maximum.at(high, row, reached)
    geometry = fragments.geometry([measure.name for measure in kind.measures])
    border = geometry.with_columns(piece=np.arange(len(fragments)), low_leaf=low, high_leaf=high)
    owners = _owners(pieces, border, kind.links(border))
    result = _close(merge, leaf, pieces, owners, border, geometry.as_arrays(GEOMETRY))
    return result._replace(touches=tuple(np.unique(reached).tolist()))


def _with_flags(stage_plan: StagePlan, fragments: Fragments, pieces: Pieces, given: LeafInput) -> Pieces:
    """`pieces`, with the flags that depend on the run and not on the kind of object."""
    if not stage_plan.is_gate:
        pieces = pieces.flagged(IS_WANTED, wanted(stage_plan, pieces.lo, pieces.hi))
    if not stage_plan.stage.object_kind.is_followed:
        # A run has all of the objects that meet its blocks, so its audit must not count those as missed.
        return pieces.flagged(IS_REPORTED, _meet(stage_plan, fragments, given.audited))
    if stage_plan.is_gate and stage_plan.stage.min_size > 1:
        return pieces.flagged(IS_CUT, _touch_skipped(stage_plan, fragments, given.examined))
    return pieces


def _meet(stage_plan: StagePlan, fragments: Fragments, blocks: BlockSet) -> Array:
    """Which fragments cover a voxel of `blocks`."""
    meets = np.zeros(len(fragments), bool)
    if blocks:
        grid = stage_plan.tiling.blocks
        row, block = grid.met(*stage_plan.stage.object_kind.bounds(fragments, stage_plan.tiling))
        meets[row[blocks.holds(grid.ids(block))]] = True
    return meets


def _touch_skipped(stage_plan: StagePlan, fragments: Fragments, examined: BlockSet) -> Array:
    """Which fragments touch a block that is not among those `examined`."""
    row, block = stage_plan.stage.object_kind.reached(fragments, stage_plan.tiling.blocks)
    blocks, inverse = np.unique(block, return_inverse=True)
    touches = np.zeros(len(fragments), bool)
    touches[row[~examined.holds(blocks)[inverse]]] = True
    return touches


def find_contacts(merge: Merge, node: Node, leaf: Node, others: list[Node]) -> NodeResult:
    """Replace the fragments on a leaf's border by contacts: a row for each pair of its pieces and `others`' that touch.

    The nodes above then hold only the objects that really cross between leaves, however many fragments lie on the
    borders. Both leaves give a contact the same `lesser` and `greater` piece.
    """
    border = merge.load_fragments(leaf.name, _BORDER)
    none = np.empty(0, np.int64)
    contacts = [Table(dict.fromkeys(("lesser", "greater", "piece", "low_leaf", "high_leaf"), none))]
    for other in others:
        far_border = merge.load_fragments(other.name, _BORDER)
        piece, far_piece = _touching_pieces(merge.stage_plan, _facing(border, other), _facing(far_border, leaf))
        own_id = leaf.first << _PIECE_BITS | piece
        far_id = other.first << _PIECE_BITS | far_piece
        columns = {
            "lesser": np.minimum(own_id, far_id),
            "greater": np.maximum(own_id, far_id),
            "piece": piece,
            "low_leaf": np.full(len(piece), min(leaf.first, other.first)),
            "high_leaf": np.full(len(piece), max(leaf.first, other.first)),
        }
        contacts.append(Table(columns))
    pieces = _open_pieces(merge, leaf)
    firsts = np.array([0, len(pieces)])
    return _close(merge, node, pieces, np.arange(len(pieces)), Table.concatenate(contacts), {"firsts": firsts})


def _facing(border: Fragments, leaf: Node) -> Fragments:
    """The rows of a border that may reach `leaf`."""
    return border.take((border["low_leaf"] <= leaf.first) & (leaf.first <= border["high_leaf"]))


def _touching_pieces(stage_plan: StagePlan, own: Fragments, far: Fragments) -> tuple[Ints, Ints]:
    """Each distinct pair of a piece of `own` and a piece of `far` that touch."""
    own = own.with_columns(is_far=np.zeros(len(own), bool))
    far = far.with_columns(is_far=np.ones(len(far), bool))
    both = own.join([own, far])
    first, second = stage_plan.stage.object_kind.touching(both)
    crosses = both["is_far"][first] != both["is_far"][second]
    first, second = first[crosses], second[crosses]
    is_first_far = both["is_far"][first]
    piece = both["piece"][np.where(is_first_far, second, first)]
    far_piece = both["piece"][np.where(is_first_far, first, second)]
    return np.divmod(np.unique(piece << _PIECE_BITS | far_piece), 2**_PIECE_BITS)


def merge_children(merge: Merge, node: Node, children: list[Node], has_contacts: bool) -> NodeResult:
    """Merge the open pieces of a node's children, whose borders hold either contacts or fragments."""
    parts = [_open_pieces(merge, child) for child in children]
    firsts = np.cumsum([0, *map(len, parts)])
    pieces = Pieces.concatenate(parts)
    del parts
    kind = merge.stage_plan.stage.object_kind
    borders = []
    for child, first in zip(children, firsts, strict=False):
        with merge.open(child.name) as file:
            rows = Table.from_arrays(file, _BORDER)
        borders.append(rows.with_columns(piece=rows["piece"] + first))
    border = Table.concatenate(borders)
    del borders
    if has_contacts:
        links = equal_pairs(border["lesser"], border["greater"])
    else:
        border = kind.fragment_type(border.columns).in_raster_order()
        links = kind.links(border)
    return _close(merge, node, pieces, _owners(pieces, border, links), border, {"firsts": firsts})


def _open_pieces(merge: Merge, node: Node) -> Pieces:
    return Pieces.unpacked(merge.load(node.name, "open"))


def _owners(pieces: Pieces, border: Table, links: tuple[Ints, Ints]) -> Ints:
    """The object of each piece, given the pairs of rows of `border` that belong together."""
    first, second = links
    return components(len(pieces), border["piece"][first], border["piece"][second])


def _close(
    merge: Merge, node: Node, pieces: Pieces, owners: Ints, border: Table, arrays: dict[str, Array]
) -> NodeResult:
    """Fold pieces into their objects, and write the node's file, which also gets `arrays`."""
    stage = merge.stage_plan.stage
    objects = pieces.combine(owners, stage.object_kind.measures)
    border = border.take((border["low_leaf"] < node.first) | (border["high_leaf"] >= node.stop))
    opened, piece = np.unique(owners[border["piece"]], return_inverse=True)
    is_kept = objects.are_kept(stage.min_size)
    is_kept[opened] = False
    arrays = {
        **arrays,
        "owners": owners,
        "opened": opened,
        "open": objects.take(opened).packed(),
        **border.with_columns(piece=piece).as_arrays(_BORDER),
    }
    return merge.save_node(node, objects, is_kept, arrays)._replace(border_rows=len(border))
