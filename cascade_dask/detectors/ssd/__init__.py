"""The single-shot detector (SSD), a network that gives boxes. Importing this package loads no torch."""
