"""The schema of `profile.json`, which holds raw measurements, and its reading and writing."""
