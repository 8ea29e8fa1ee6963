"""The diagnostics, with one file for each cause of slowness.

To add one, write a file here with a list called `DIAGNOSTICS`; `diagnostic.py` says which class to
use. The file is found automatically. Its docstring becomes its entry on the reference page, so give
it the same three paragraphs as the others.
"""
