"""Examples, their losses, and the one learner and loop that every stage uses."""
