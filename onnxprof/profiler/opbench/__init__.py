"""Single operators to benchmark: their shapes, their graphs and the results that they must give."""
