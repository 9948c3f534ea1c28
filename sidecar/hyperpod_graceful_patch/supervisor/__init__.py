"""One drain, from its cause to its outcome. Nothing here knows which launcher has started the ranks."""
