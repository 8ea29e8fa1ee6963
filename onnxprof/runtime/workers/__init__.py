"""Worker and child processes, and the classes through which the parent controls them."""
