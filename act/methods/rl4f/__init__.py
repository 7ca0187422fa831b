"""RL4F (arXiv 2305.08844): a small model learns critiques that repair a frozen model's answers."""
