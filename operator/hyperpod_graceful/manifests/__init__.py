"""Reads manifests as people save them, and writes changes back without touching the rest."""
