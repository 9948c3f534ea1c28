"""Slurm: the keeper of a batch script, our `srun`, and the platform of the parents that they start."""
