"""One module for each family, with the family's name.

These modules import JAX inside methods, so that a saved result prints and predicts without it.
"""
