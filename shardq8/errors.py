class CheckpointError(ValueError):
    """A checkpoint or state dict is damaged, or does not fit what it is loaded into."""
