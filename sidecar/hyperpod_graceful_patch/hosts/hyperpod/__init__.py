"""All that the patch knows of AWS's agent: its internals, torch's launcher inside it, and its HTTP API."""
