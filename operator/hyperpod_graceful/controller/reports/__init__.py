"""Keeps a JobReport for each job, and does what depends on one: saving now, and giving GPUs back."""
