"""A container of a Kubernetes pod, with our sidecar beside it."""
