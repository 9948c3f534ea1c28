"""Finds mistakes in a job. It does no I/O, so the webhook and `check` share it."""

from hyperpod_graceful.lint.job import check_job
from hyperpod_graceful.model.findings import Finding

__all__ = ["Finding", "check_job"]
