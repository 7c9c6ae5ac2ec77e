"""Warm-up adaptation: compute the kernel's tuning parameters from the chains' statistics."""
