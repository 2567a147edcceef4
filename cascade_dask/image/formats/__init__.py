"""The formats that images are read from.

`protocol` says what a format is, `built_in` lists ours, and `registry` picks the one for a path. Each reader turns
its format's metadata into a `StoredImage`, and leaves the decoding of voxels to a library.
"""
