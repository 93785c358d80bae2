#!/usr/bin/env python3
"""Time whole GRPO updates on the `bench-small` workload in plain PyTorch, with each group sharing one prefix cache.

This is the strong baseline: transformers' model, and a training loop written for the purpose. The policy's prefix runs
once, for sampling and the backward pass together, and the reference's once. It needs trl_grpo.py's environment.
"""

import argparse
import copy
import json
import resource
import statistics
import tempfile
import time

import torch
import transformers as hf
from trl_grpo import VOCAB, small_model

MARKER = 2


def prefill(model, features, prompt):
    """Returns each layer's keys and values for the images and the prompt, which attend both ways."""
    text = model.model.language_model
    embeddings = torch.cat([features, text.embed_tokens(prompt)], 1)
    two_way = torch.zeros(1, 1, embeddings.shape[1], embeddings.shape[1])
    cache = text(inputs_embeds=embeddings, attention_mask=two_way, use_cache=True).past_key_values
    return [(layer.keys, layer.values) for layer in cache.layers]


def logits(model, cache, tokens, **inputs):
    states = model.model.language_model(input_ids=tokens, past_key_values=cache, **inputs).last_hidden_state
    return model.lm_head(states).float()


def cache_for(prefix, rows):
    return hf.DynamicCache(
        [(keys.expand(rows, -1, -1, -1), values.expand(rows, -1, -1, -1)) for keys, values in prefix]
    )


@torch.no_grad()
def sample(model, prefix, group, length):
    """Decodes the group as one sequence under a mask, which is a fifth quicker than copying the cache for each row."""
    cache, tokens, start = cache_for(prefix, 1), [torch.full((1, group), MARKER)], prefix[0][0].shape[2]
    mask = torch.ones(group, start, dtype=torch.bool)
    for step in range(length):
        mask = torch.cat([mask, torch.eye(group, dtype=torch.bool)], 1)
        positions = torch.full((1, group), start + step)
        found = logits(model, cache, tokens[-1], attention_mask=mask[None, None], position_ids=positions)
        tokens.append(torch.multinomial(found[0].softmax(-1), 1).T)
    return torch.cat(tokens).T


def logprobs(model, prefix, tokens):
    found = logits(model, cache_for(prefix, len(tokens)), tokens[:, :-1])
    return found.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def add_gradient(policy, reference, args):
    """Samples a group for one new observation, and adds its gradient to the policy's."""
    pixels, prompt = torch.randn(args.cameras, 3, 224, 224), torch.randint(5, VOCAB, (1, args.prompt_tokens))
    with torch.no_grad():
        features = policy.model.multi_modal_projector(policy.model.vision_tower(pixels).last_hidden_state)
        features = features.flatten(0, 1)[None]
        reference_prefix = prefill(reference, features, prompt)
    prefix = prefill(policy, features, prompt)
    leaves = [[each.detach().requires_grad_() for each in layer] for layer in prefix]
    tokens = sample(policy, leaves, args.group, args.completion_tokens)
    rewards = -(tokens.sum(1) % 97).float()
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

    for part, advantage in zip(tokens.split(args.micro_batch), advantages.split(args.micro_batch), strict=True):
        with torch.no_grad():
            reference_logprobs = logprobs(reference, reference_prefix, part)
        ours = logprobs(policy, leaves, part)
        ratio, log_ratio = (ours - ours.detach()).exp(), reference_logprobs - ours
        surrogate = torch.minimum(ratio * advantage[:, None], ratio.clamp(0.8, 1.2) * advantage[:, None])
        loss = 0.02 * (log_ratio.expm1() - log_ratio) - surrogate
        (loss.mean(1).sum() / args.group / args.observations).backward()
    torch.autograd.backward(
        [each for layer in prefix for each in layer], [each.grad for layer in leaves for each in layer]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=int, default=4)
    parser.add_argument("--group", type=int, default=64)
    parser.add_argument("--cameras", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=62)
    parser.add_argument("--completion-tokens", type=int, default=48)
    parser.add_argument("--micro-batch", type=int, default=16)
    parser.add_argument("--updates", type=int, default=2, help="timed updates, after one warm-up")
    parser.add_argument("--bf16", action="store_true", help="mixed precision")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        policy, _ = small_model(folder)
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in policy.parameters() if each.requires_grad], 1e-6, fused=True)
    times = []
    for _ in range(1 + args.updates):
        start = time.perf_counter()
        with torch.autocast("cpu", enabled=args.bf16):
            for _ in range(args.observations):
                add_gradient(policy, reference, args)
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    print(json.dumps({
        "peer": f"transformers {hf.__version__}, torch {torch.__version__}", **vars(args),
        "seconds_per_observation": round(statistics.median(times[1:]) / args.observations, 3),
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }))  # fmt: skip


if __name__ == "__main__":
    main()
