"""What the cluster knows of jobs, live and past, for `status`, `wait` and `checkpoint`."""
