"""Stage 1: DDP reduces the gradients, and each rank keeps its own shard of the state."""
