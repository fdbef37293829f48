"""The two checkpoint layouts, which docs/format.md specifies."""
