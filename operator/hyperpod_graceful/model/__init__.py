"""Names, settings, and what we need to know of jobs and pods. Does no I/O."""
