"""One parameter: its record, its state, and that state as it is saved."""
