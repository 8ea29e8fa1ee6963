"""Causes of slowness: how to see each, what to say about it, and how to cure it."""
