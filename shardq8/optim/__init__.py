"""The optimizers and their state."""
