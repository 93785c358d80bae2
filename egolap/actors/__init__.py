"""The sampler role."""
