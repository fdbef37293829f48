from shardq8.checkpoint.format.sharded_read import StoredTensor, materialise  # noqa: F401
