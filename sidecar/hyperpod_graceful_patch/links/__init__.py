"""The supervisor's connections: to the sidecar, to the other pods and to the ranks."""
