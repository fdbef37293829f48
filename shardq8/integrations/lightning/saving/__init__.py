"""Decides when the Trainer saves and from where it resumes, the same on all ranks."""
