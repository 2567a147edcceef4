"""Pictures of a run: its image, with the examined blocks and the objects on it."""
