"""One module for each kind of result, named as in `results.recording.Kind`.

Each has `VIEW`, which says how the kind is shown, and `RESULT`, the class that the library returns.
"""
