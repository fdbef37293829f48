"""Optimizers that earlier releases pickled name this module."""

from shardq8.step.controls import SkipCount

__all__ = ["SkipCount"]
