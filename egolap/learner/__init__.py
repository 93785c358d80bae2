"""The GRPO learner role."""

from egolap import process

process.tune()
