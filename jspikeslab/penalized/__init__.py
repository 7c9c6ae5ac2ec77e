"""SCAD and the adaptive lasso with missing covariates: EM, tuning and standard errors."""
