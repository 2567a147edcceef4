"""Teaches a small network to foresee the last stage's objects from a gate's level.

`attempt` decides whether to try. `design` chooses the level, `examples` pairs its voxels with the answers in
the journal, `learn` fits a network to them, and `candidate` makes a gate of that.
"""
