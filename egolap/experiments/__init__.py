"""Experiments: many runs, and which of them won."""
