"""Writes an optimizer's state dict, and loads ours or another library's."""
