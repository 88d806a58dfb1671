"""Input files in, results out."""
