"""A one-node test cluster."""
