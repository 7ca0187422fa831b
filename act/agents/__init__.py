"""Agents, how they decode and rerank actions, and their rollouts."""
