"""Scores a run against a label image, a table of points or another run."""
