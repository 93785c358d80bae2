"""What pre-training and GRPO share: devices, the optimiser, and weights in transit."""
