"""One module for each cause. Each has `FIXES`, and is listed in `fixes/catalogue.py`."""
