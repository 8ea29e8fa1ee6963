"""The machine, its runtime and the providers."""
