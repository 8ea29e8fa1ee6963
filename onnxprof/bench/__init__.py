"""Prepares the benchmark cases, checks their outputs, and times them in alternation."""
