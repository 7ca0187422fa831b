"""States, episodes and pairs, and the folders that hold pairs, questions and runs."""
