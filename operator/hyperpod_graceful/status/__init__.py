"""What `status`, `wait` and `checkpoint` can find out about a job, live or past."""
