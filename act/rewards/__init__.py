"""Rewards for actions, and verifiers for answers."""
