"""Charts as matplotlib figures, made without pyplot and shared by the report and notebooks."""
