"""Single operators to benchmark: their shapes, their graphs and their reference results."""
