"""Groups of processes, and the collectives between them."""
