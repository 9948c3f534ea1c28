"""A launcher starts the ranks. Each has a folder here, with how to hold it and what its exit means."""
