"""What runs inside a rank. It talks only to its own agent."""
