"""Runs benchmarks on the machines of a Dask cluster."""
