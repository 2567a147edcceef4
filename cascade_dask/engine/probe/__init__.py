"""Tests of a stage's detector, which find the halo and alignment that it needs.

`trial.probe` runs before the scan, on synthetic patches. `retest.retest` runs after it, on real objects. Both give a
`ProbeResult`. A detector's *reach* is how far away a voxel can change a score, and a detector is *global* if its reach
has no end, so that no halo is enough.

The tests are measurements, and no proof. Unless a comment derives it, each constant in this package is a tuned guess:
large enough to catch the filters, networks and whole-object operations in the test suite, and small enough to be quick.
"""
