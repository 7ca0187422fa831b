"""Single-turn tasks with reference answers."""
