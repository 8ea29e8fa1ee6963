"""Shows a recording as text, tables, charts and files. Nothing here measures."""
