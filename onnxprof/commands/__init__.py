"""One module for each command. Each makes cases, has them measured and returns a recording."""
