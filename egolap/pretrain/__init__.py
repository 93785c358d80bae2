"""Supervised pre-training of the Mixture-of-Transformers."""

from egolap import process

process.tune()
