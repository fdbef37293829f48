"""The ways in which a bucket's gradients and weights travel between the ranks."""
