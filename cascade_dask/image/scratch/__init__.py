"""Decoded chunks that the processes of one machine share through temporary files."""
