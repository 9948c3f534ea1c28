"""Watches in; notices and Events out."""
