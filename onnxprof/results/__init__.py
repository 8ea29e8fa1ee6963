"""What was measured, as raw samples, and the file that holds them."""
