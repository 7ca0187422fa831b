"""Agentic Critical Training."""
