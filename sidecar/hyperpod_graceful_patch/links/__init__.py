"""The agent's connections to the other parts."""
