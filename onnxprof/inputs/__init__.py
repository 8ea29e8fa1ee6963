"""Turns a model and the settings into cases that can run: inputs, batches and precisions."""
