"""Drawing replies from a model."""
