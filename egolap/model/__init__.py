"""The Mixture-of-Transformers, as pure functions of a flat dict of named weights.

The trunk is the vision-language backbone. The prefix is an observation's images and prompt, and their KV cache. Three
entry points serve pre-training, sampling, GRPO and control alike:

    trunk.encode_prefix   images and prompt, to per-layer keys and values
    trunk.run_text        text that attends to those keys and values
    expert.velocity       the action expert, which attends to them too

No function here stops the gradient into the prefix. For knowledge insulation, the caller applies
`jax.lax.stop_gradient` to the prefix that it gives the expert. Equation numbers are those of the EgoLAP paper.

Axes: B observations, C cameras, S image side, I image tokens, L prompt tokens, P prefix tokens, R rows that share a
prefix, N tokens in a row, M cache slots, G completions, T tokens in a completion, D width, H query heads, K key-value
heads, F head size, V vocabulary, A arms.
"""

from egolap import process

process.tune()
