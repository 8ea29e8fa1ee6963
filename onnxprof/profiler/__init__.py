"""What the samples mean. Pure functions."""
