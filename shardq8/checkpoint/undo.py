from shardq8.checkpoint.restoring import AttributesUndo, Undo, undoing  # noqa: F401
