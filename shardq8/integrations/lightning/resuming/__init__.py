"""Lets a job go on from a checkpoint of any hook, as if it had never stopped."""
