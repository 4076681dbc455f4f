"""Train a small EAGLE-3 head for a few minutes on a CPU, to check acceptance with real weights.

    python -m scripts.train_eagle_head FOLDER

It learns to predict the model's next choice on the model's own replies. It is no head to serve with.
"""

import argparse
import pydoc_data.topics
import random
from collections import Counter

import torch
import torch.nn.functional as F

from pdserve import LLM
from tests.engine.speculation.heads import Head, tapped
from tests.support.models import SMOL, Reference

TASKS = (
    "Explain {} to a beginner.",
    "Write a Python example of {}.",
    "Tell a story about {}.",
    "Give advice on {}.",
)
SUBJECTS = (
    "the weather",
    "a garden",
    "travel",
    "money",
    "music",
    "sleep",
    "the sea",
    "sorting a list",
    "history",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--replies", type=int, default=128)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)

    subjects = [*SUBJECTS * 8, *pydoc_data.topics.topics]
    chats = [
        [{"role": "user", "content": random.choice(TASKS).format(random.choice(subjects))}]
        for _ in range(options.replies)
    ]
    seeds = [{"seed": seed} for seed in range(len(chats))]
    replies = LLM(options.model).chat(chats, seeds, max_tokens=96, temperature=0.7)
    target, examples = Reference(options.model).model.requires_grad_(False), []
    for reply in replies:
        tokens = reply.prompt_token_ids + reply.token_ids
        features, last = tapped(target, tokens)
        examples.append((features[:-1], torch.tensor(tokens[1:]), target.lm_head(last[1:]).argmax(-1)))

    counts = Counter(token for _, _, choices in examples for token in choices.tolist())
    token_ids = torch.tensor(sorted(counts))
    head = Head(target, token_ids, intermediate=target.config.hidden_size)
    head.lm_head.weight.data = 0.3 * target.lm_head.weight[token_ids]
    # The tapped layers differ a hundredfold in size. Training sees them evened out.
    scale = torch.cat([features[1:] for features, _, _ in examples]).square().mean(0).rsqrt()
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=options.steps)
    for step in range(options.steps):
        loss = torch.zeros(())
        for features, tokens, choices in random.sample(examples, 2):
            hidden, wanted = head.fc(features * scale), torch.searchsorted(token_ids, choices)
            out = head(hidden, tokens)
            loss += F.cross_entropy(head.logits(out), wanted)
            # Later drafts are made from its own output, in place of a feature.
            loss += 0.5 * F.cross_entropy(
                head.logits(head(torch.cat([hidden[:1], out[:-1]]), tokens)), wanted
            )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item() / 3:.2f}", flush=True)
    head.fc.weight.data *= scale
    print(f"A head with {len(token_ids)} tokens is in {head.save(options.folder)}.")


if __name__ == "__main__":
    main()
