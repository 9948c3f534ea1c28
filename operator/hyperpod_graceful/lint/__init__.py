"""Finds mistakes in a job. It does no I/O, so the webhook and `check` share it."""

from hyperpod_graceful.lint.job import check_job

__all__ = ["check_job"]
