"""The search behind `tune`: one loop of trials under one deadline."""
