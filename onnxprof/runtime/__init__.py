"""How to run it: workers, turns, providers, traces and the machine."""
