"""Pictures of an image with blocks and objects on it. Knows nothing of output folders."""
