"""Agents that propose several actions, and let a critic weigh them."""
