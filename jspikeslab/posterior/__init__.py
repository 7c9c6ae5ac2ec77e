"""Fitted results: summaries, credible sets, prediction, plots and storage."""
