"""Charts as matplotlib figures, made without pyplot and shared by the report and notebooks.

A function that draws a chart returns None if the result has no data for it.
"""
