"""One module for each graph rewrite."""
