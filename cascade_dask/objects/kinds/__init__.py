"""The built-in kinds of object, a file each."""
