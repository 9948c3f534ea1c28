"""A training loop that the script has written itself. It saves and loads, and we agree, mark and find."""
