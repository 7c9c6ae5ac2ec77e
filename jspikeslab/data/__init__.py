"""Input validation, standardisation and design matrices."""
