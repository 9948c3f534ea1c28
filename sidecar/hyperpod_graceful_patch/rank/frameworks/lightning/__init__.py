"""The adapter for the Trainer of Lightning."""
