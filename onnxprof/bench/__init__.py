"""Makes cases ready to run, checks their outputs, and measures them in turns."""
