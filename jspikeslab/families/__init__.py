"""The `Family` protocol, its implementations in `likelihoods`, and their shared samplers."""
