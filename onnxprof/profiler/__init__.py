"""Turns measurements into tables of kernels and layers, and into findings on what is slow."""
