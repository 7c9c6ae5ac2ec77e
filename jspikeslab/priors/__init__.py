"""Model priors, the spike-and-slab prior, variance priors and presets."""
