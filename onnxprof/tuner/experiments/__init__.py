"""Finds out why a kernel or a call is slow, by varying one thing and timing both versions."""
