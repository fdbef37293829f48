"""Exports a model's weights as a folder that `from_pretrained` reads."""
