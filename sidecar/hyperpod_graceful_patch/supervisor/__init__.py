"""One drain, from its cause to its outcome. Nothing here knows which host has started the ranks."""
