"""Ties each kernel that ran to the layers of the user's model, and counts its work."""
