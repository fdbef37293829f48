"""Stage 2: each rank keeps only its own shard of each gradient."""
