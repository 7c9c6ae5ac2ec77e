"""The inference loop: pure JAX functions of fixed shapes."""
