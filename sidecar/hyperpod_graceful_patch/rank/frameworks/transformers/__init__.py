"""The adapter for the Trainer of Transformers, and its subclasses."""
