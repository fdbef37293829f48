"""`overlap_step` at stages 1 and 2: the new weights travel while the next forward pass runs."""
