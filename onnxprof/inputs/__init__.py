"""Finds a model's file and makes its inputs, from the user's samples or from guesses."""
