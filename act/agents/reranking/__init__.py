"""Agents that let a critic choose among the policy's likeliest actions."""
