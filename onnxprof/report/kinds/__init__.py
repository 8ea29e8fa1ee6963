"""One module for each kind of result, such as `profile` or `tune`, named as in the recording.

Each has `VIEW`, which says how the kind is shown, and `RESULT`, the class that the library returns.
"""
