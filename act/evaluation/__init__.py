"""Measures a model on held-out pairs, states and live episodes."""
