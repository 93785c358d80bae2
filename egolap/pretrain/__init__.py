"""Supervised pre-training of the Mixture-of-Transformers."""
