"""The decisions. Nothing here does I/O."""
