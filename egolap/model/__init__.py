"""The Mixture-of-Transformers, as pure functions of a flat dict of named weights.

Three entry points serve pre-training, sampling, GRPO and control alike:

    trunk.encode_prefix   images and prompt, to per-layer keys and values
    trunk.run_text        text against those keys and values
    expert.velocity       the action expert against them, detached

Axes: B observations, C cameras, I image tokens, L prompt tokens, P prefix tokens, R rows that share a prefix,
N tokens in a row, G completions, T tokens in a completion, D width, H query heads, K key-value heads, F head size,
V vocabulary, A arms.
"""
