"""GRPO post-training for vision-language-action models."""
