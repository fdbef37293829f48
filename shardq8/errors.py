class CheckpointError(ValueError):
    """A checkpoint or state dict is damaged, or does not fit what it is loaded into."""


class NoCounterpartError(TypeError, ValueError):
    """No optimizer of ours would do what this one does."""
