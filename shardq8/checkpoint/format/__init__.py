"""The bytes of each kind of checkpoint, which docs/format.md specifies."""
