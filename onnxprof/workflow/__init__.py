"""The jobs: each makes cases, has them measured in turns, and returns a recording."""
