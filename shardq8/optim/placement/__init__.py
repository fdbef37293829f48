"""Which process owns which elements of a parameter."""
