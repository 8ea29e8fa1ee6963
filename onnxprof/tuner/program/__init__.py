"""Runs a user's program with the recorder in it, and reads what the recorder wrote."""
