"""Spreading turns over the workers of a cluster."""
