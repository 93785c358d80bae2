"""RL algorithms: what is sampled, how it is scored, and what is learnt from it. `orchestrator.rl` runs any of them."""
