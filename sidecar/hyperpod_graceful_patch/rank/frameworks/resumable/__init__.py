"""`resumable()`: the script writes the loop, and we save, load and find the place in the data."""
