"""Single-turn tasks: a question, a reference answer and a checker."""
