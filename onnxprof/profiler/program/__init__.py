"""Runs a user's program with the recorder in it, and reads what was recorded."""
