"""The NumPyro interfaces and the command line."""
