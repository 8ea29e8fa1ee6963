"""Holds one module for each command, which measures and returns the results as a `Recording`."""
