"""Finds mistakes in a job. Pure, on plain dicts, and shared by the webhook and `check`."""

from hyperpod_graceful.lint.finding import Finding
from hyperpod_graceful.lint.job import check_job

__all__ = ["Finding", "check_job"]
