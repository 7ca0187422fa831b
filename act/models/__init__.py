"""Causal language models: loading, chat encoding, and scoring over a prefix tree."""
