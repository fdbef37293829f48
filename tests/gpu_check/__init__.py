"""`make gpu-check`: the most that ten minutes on this machine's GPUs can tell."""
