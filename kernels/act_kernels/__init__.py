"""Fused log-probability kernels."""
