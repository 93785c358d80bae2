"""The actor role of language RL: sampling groups of completions, and evaluating on held-out observations."""
