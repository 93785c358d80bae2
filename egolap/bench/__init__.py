"""Benchmarks. They run the product's own code on made-up data."""
