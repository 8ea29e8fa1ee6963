"""Tunes a program's models, validates the winners on the program itself, and writes best.py."""
