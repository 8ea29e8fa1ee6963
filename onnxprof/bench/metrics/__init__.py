"""Quality metrics, which evaluate a model on its task, such as finding the same class or boxes.

To add one, write NAME.py here with a subclass of `Metric` whose `name` is NAME, and add NAME to
`METRICS` in results/settings.py. The command line reads that list without importing numpy.
"""
