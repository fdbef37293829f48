"""Follows the training loaders, so that a resumed job gets the batches that it would have had."""
