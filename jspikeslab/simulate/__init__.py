"""Simulated regression data with known coefficients."""

from .simulator import Design, Simulated, dataset

__all__ = ["Design", "Simulated", "dataset"]
