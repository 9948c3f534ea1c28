"""The host for any command but the agent: a small process that is the command's parent."""
