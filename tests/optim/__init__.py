"""The optimizers, in one process."""
