"""Checkpoints from, and to, the layouts of transformers and openpi."""
