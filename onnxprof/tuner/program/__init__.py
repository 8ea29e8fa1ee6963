"""Tunes a program's models, checks the program's output with them, and writes best.py."""
