"""The GRPO learner role."""
