"""Development tools: installing, building images, the demo and the benchmarks."""
