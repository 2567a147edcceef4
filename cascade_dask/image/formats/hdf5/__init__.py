"""HDF5 and the formats built on it. `reader` opens them."""
