"""Pre-training targets: language actions, and the paper's baselines (§4.1, §4.4)."""
