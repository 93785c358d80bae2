"""Checkpoints: what one holds, and how it is written and read."""
