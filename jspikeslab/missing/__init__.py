"""Covariate models for missing values, in fitting and in prediction."""
