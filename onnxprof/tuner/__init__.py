"""The tuner, which searches for the fastest way to run a model within the user's limits."""
