"""The sidecar service. Internal."""
