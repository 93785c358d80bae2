"""The learner role of RL, and GRPO's objective."""

from egolap import process

process.tune()
