"""Detectors that run torch networks. Importing this package loads no torch."""
