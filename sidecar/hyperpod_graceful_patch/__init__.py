"""The patch and its launcher. Internal. Runs in training images: standard library only, Python 3.10+."""
