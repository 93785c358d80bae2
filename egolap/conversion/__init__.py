"""Converts checkpoints from and to the formats of transformers and openpi."""
