"""Finds the journals of a user's Slurm jobs."""

import glob
import os
import re

from hyperpod_graceful_patch.platforms.slurm import journal

JOB_ID = re.compile(r"\d+(_\d+)?")


def is_path(name: str) -> bool:
    return name.endswith(journal.SUFFIX)


def find(job: str | None, *more_folders: str) -> dict[str, str]:
    """Paths by job id, oldest job first. An array's id gives each element, and None gives every job."""
    patterns = ["*"] if job is None else [glob.escape(job), f"{glob.escape(job)}_*"]
    found: dict[str, str] = {}
    for folder in (journal.index(os.environ), *more_folders, os.curdir):
        for pattern in patterns:
            for path in glob.glob(os.path.join(glob.escape(folder), journal.file_name(pattern))):
                name = os.path.basename(path).removeprefix(journal.PREFIX).removesuffix(journal.SUFFIX)
                if JOB_ID.fullmatch(name) and os.path.isfile(path):
                    found[name] = max(found.get(name, path), path, key=os.path.getmtime)
    return {name: os.path.realpath(found[name]) for name in sorted(found, key=_numbers)}


def _numbers(job: str) -> list[int]:
    return [int(each) for each in job.split("_")]
