"""Causes of slowness: how to check for each, what to say about it, and how to fix it."""
