"""Adapters to transformers' Trainer and to Accelerate."""
