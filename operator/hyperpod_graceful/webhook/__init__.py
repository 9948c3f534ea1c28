"""Admission, its server and its TLS."""
