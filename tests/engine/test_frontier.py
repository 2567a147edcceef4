"""The frontier alone, on a made-up graph of which blocks' objects reach which, with tasks that end in any order."""

import dataclasses
import itertools

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from scipy.sparse.csgraph import breadth_first_order

import cascade_dask as cd
from cascade_dask.detectors import Intensity
from cascade_dask.engine.frontier import Frontier, Outcome
from cascade_dask.engine.plan import make_plan
from cascade_dask.executor.serial import SerialExecutor
from cascade_dask.geometry import Box
from cascade_dask.geometry.blocks import BlockSet, Tiling

SIDE = 6
BLOCKS = SIDE * SIDE
NO_SEEDS = np.empty((0, 3), np.int64)
_IMAGE = cd.open_image(np.zeros((4 * SIDE, 4 * SIDE), np.uint8))
_PLAN = make_plan(cd.Cascade([cd.Stage(Intensity(), threshold=0, block=4)]), _IMAGE, None, SerialExecutor()).last
TILING = Tiling(_PLAN.tiling.blocks, (2, 4), (1, 1))
PLAN = dataclasses.replace(_PLAN, tiling=TILING)


def block_set(ids):
    return BlockSet.of(TILING, np.array(sorted(ids), np.int64))


def ids_of(bits):
    return set(BlockSet(TILING, bits).ids().tolist())


class Stage(RuleBasedStateMachine):
    @initialize(
        seed=st.integers(0, 2**16), links=st.sampled_from([0.05, 0.02, 0.2]), share=st.sampled_from([0.5, 0.05])
    )
    def flag(self, seed, links, share):
        random = np.random.default_rng(seed)
        self.reaches = random.random((BLOCKS, BLOCKS)) < links
        self.flagged = set(np.flatnonzero(random.random(BLOCKS) < share).tolist())
        self.frontier = Frontier(PLAN, block_set(self.flagged), follows=True)
        self.running = []
        self.journal = []
        self.ran = set()

    def work(self, batch, rounds):
        """What a task does: its own blocks, and for some rounds those that they reach in the groups that it claims."""
        blocks = ids_of({part.group: part.bits for part in batch.parts})
        taken = {part.group: part.taken for part in batch.parts if part.taken is not None}
        allowed = set(block_set(range(BLOCKS)).only(taken).ids().tolist()) - ids_of(taken)
        ran, reached = set(), set()
        for _ in range(rounds):
            ran |= blocks
            reached |= set(np.flatnonzero(self.reaches[sorted(blocks)].any(axis=0)).tolist())
            blocks = (reached & allowed) - ran
        return Outcome("record", block_set(ran), block_set(reached - ran - ids_of(taken)), NO_SEEDS)

    def take_in(self, outcome, batch):
        ran = set(outcome.ran.ids().tolist())
        assert not ran & self.ran, "a block ran twice"
        self.ran |= ran
        self.frontier.finish(outcome, batch)

    @rule(limit=st.integers(1, 12), tasks=st.integers(1, 6))
    def hand_out(self, limit, tasks):
        for _ in range(tasks):
            if batch := self.frontier.take(limit):
                assert len(batch) <= limit
                self.running.append(batch)

    @precondition(lambda self: self.running)
    @rule(place=st.integers(0, 100), rounds=st.integers(1, 3))
    def finish(self, place, rounds):
        batch = self.running.pop(place % len(self.running))
        self.journal.append(self.work(batch, rounds))
        self.take_in(self.journal[-1], batch)

    @rule(random=st.randoms(use_true_random=False), unheard=st.integers(0, 2))
    def die_and_resume(self, random, unheard):
        """Some running tasks have written their record and the others never will. Records are read in any order."""
        self.journal += [self.work(batch, 2) for batch in self.running[:unheard]]
        random.shuffle(self.journal)
        self.frontier = Frontier(PLAN, block_set(self.flagged), follows=True)
        self.running, self.ran = [], set()
        for outcome in self.journal:
            self.take_in(outcome, None)

    @invariant()
    def counts_agree(self):
        assert self.frontier.finished == len(self.ran)
        assert self.frontier.running == sum(map(len, self.running))
        assert len(self.flagged | self.ran) <= self.frontier.total <= len(self.reachable())

    def reachable(self):
        found = (breadth_first_order(self.reaches, block, return_predecessors=False) for block in self.flagged)
        return set(itertools.chain.from_iterable(found))

    def teardown(self):
        if not hasattr(self, "frontier"):
            return
        self.hand_out(2, 4)
        while self.running:
            self.finish(0, 1)
            self.hand_out(2, 4)
        assert self.ran == self.reachable()
        assert self.frontier.waiting == 0


TestEveryReachableBlockRunsOnce = Stage.TestCase
TestEveryReachableBlockRunsOnce.settings = settings(max_examples=30, stateful_step_count=20)


def test_without_following_reached_blocks_are_only_noted():
    frontier = Frontier(PLAN, block_set([0]), follows=False)
    batch = frontier.take(8)
    frontier.finish(Outcome("record", block_set([0]), block_set([1, 30]), NO_SEEDS), batch)
    assert frontier.take(8) is None
    assert frontier.beyond.ids().tolist() == [1, 30]


def test_a_block_outside_the_region_is_visited_once_for_each_new_seed():
    frontier = Frontier(dataclasses.replace(PLAN, area=Box.of((4, 4))), block_set([0]), follows=True)
    nothing = block_set([])
    frontier.finish(Outcome("first", block_set([0]), nothing, np.array([[1, 2, 4]])), frontier.take(8))
    batch = frontier.take(8)
    assert [(visit.block, visit.seeds.tolist(), visit.record) for visit in batch.visits] == [(1, [[2, 4]], None)]

    # A seed that comes while the block is being visited waits, and then finds the block's record.
    frontier.finish(Outcome("other", nothing, nothing, np.array([[1, 2, 4], [1, 52, 54]])))
    assert frontier.take(8) is None
    frontier.finish(Outcome("visit", block_set([1]), nothing, NO_SEEDS), batch)
    (visit,) = frontier.take(8).visits
    assert (visit.seeds.tolist(), visit.record) == ([[52, 54]], "visit")
