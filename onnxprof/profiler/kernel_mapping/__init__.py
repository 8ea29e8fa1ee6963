"""Maps the kernels that ran to the layers of the user's model."""
