"""One module for each command. Each runs its measurements and returns them as a `Recording`."""
