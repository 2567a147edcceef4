"""Files on disks and servers: how they are read and written, and where a command may write.

`Location` reads an input and `Folder` writes an output; both reach a URL through `remote`. `guard` and `claim` keep a
command from replacing what is not its own, and `ome` builds the metadata of OME-Zarr.
"""
