"""Shards optimizer state, and at stage 2 gradients, over torch.distributed."""
