"""The optimizer step, from checked parameters to calls of kernels."""
