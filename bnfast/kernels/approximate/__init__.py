"""Sampling and belief propagation."""
