"""The mode search: find high-probability models that single-column additions do not reach."""
