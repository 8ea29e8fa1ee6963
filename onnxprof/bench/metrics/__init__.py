"""Quality in the terms of a model's task, such as the same class or the same boxes."""
