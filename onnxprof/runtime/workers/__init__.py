"""Child processes, and the parent's handles on them."""
