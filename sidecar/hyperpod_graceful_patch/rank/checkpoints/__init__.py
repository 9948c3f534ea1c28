"""Checkpoints, whatever the framework: their markers, the search, saving, resuming and the check."""
