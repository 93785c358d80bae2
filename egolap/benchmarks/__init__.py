"""Published benchmarks: their tasks, their own interpreters, and the adapters that run in those."""
