"""Runs models: sessions, providers, worker processes, kernel timers and the program recorder."""
