"""Optimizers that earlier releases pickled name this module."""

from shardq8.placement.deepspeed_flat import SwapDetector as PartitionGuard

__all__ = ["PartitionGuard"]
