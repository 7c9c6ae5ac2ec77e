"""The modules of scripts/benchmark.py. No imports here: the baselines' interpreter loads it."""
