"""Views of a recording. Nothing here measures."""
