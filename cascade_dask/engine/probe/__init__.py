"""Tests of a stage's detector, which find the halo and alignment that it needs."""
