"""Writes an image as an OME-Zarr pyramid.

`plan` cuts the work into passes and tiles, `arrays` encodes the shards, `folder` tells what is left to do in an output
folder, and `write` runs it all.
"""
