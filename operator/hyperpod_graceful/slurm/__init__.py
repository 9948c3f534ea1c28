"""Slurm, from the login node. Nothing here needs Kubernetes. What runs inside a job is in the patch."""
