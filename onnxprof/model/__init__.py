"""What to run: files, graphs, inputs, exports and rewritten copies. No clocks."""
