"""Pure Markov kernels for one chain."""
