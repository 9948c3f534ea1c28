"""Any launcher without our hooks, or none at all. We know its ranks only by what they announce."""
