"""A real Slurm on loopback, for the tests, the benchmarks and the demo."""
