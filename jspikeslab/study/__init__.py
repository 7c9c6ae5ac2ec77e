"""Simulation studies: grids of designs and methods, run in resumable batches."""
