"""Saves and loads checkpoints, in the layouts that docs/format.md specifies."""
