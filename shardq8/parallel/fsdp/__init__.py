"""Stage 3: FSDP2 shards the weights, and this package gives it the behaviour of DDP."""
