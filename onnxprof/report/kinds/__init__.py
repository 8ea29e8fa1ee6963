"""One module for each kind of result, named as its tag in `results.recording`.

Each has `VIEW`, which says how the kind is shown, and `RESULT`, the class that the library returns.
"""
