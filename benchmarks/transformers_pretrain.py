"""Time pre-training steps of transformers' PaliGemma on the batch of `egolap bench pretrain`. Prints one JSON line."""

import argparse
import json
import statistics
import time
import types

import torch
from trl_grpo import VOCAB, make_model

IMAGE_TOKENS, PROMPT_TOKENS = 3 * 256, 62

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--micro-batch", type=int, default=1)
parser.add_argument("--text-tokens", type=int, default=46)
parser.add_argument("--steps", type=int, default=3, help="timed steps, after one warm-up")
args = parser.parse_args()

model, times = make_model(types.SimpleNamespace(image_token_id=4)).train(), []
optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
for _ in range(1 + args.steps):
    ids = torch.randint(5, VOCAB, (args.batch, IMAGE_TOKENS + PROMPT_TOKENS + args.text_tokens + 1))
    ids[:, :IMAGE_TOKENS], pixels = 4, torch.rand(args.batch, 3, 3, 224, 224)
    start = time.perf_counter()
    for rows, images in zip(ids.split(args.micro_batch), pixels.split(args.micro_batch), strict=True):
        fed = rows[:, :-1]
        causal = (torch.arange(fed.shape[1]) >= IMAGE_TOKENS + PROMPT_TOKENS).long().expand_as(fed)
        # Logits only where there is loss, which is quicker than passing labels.
        logits = model(fed, images.flatten(0, 1), token_type_ids=causal, logits_to_keep=args.text_tokens).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, -args.text_tokens :].flatten()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter() - start)
print(json.dumps(vars(args) | {"seconds_per_step": round(statistics.median(times[1:]), 3)}))
