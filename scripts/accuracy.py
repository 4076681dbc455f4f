"""How far a split cluster's replies are from Transformers' in float32, with trained weights.

The prompts are passages of Python's own language reference, which every installation has.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cluster import Cluster, generate_body

SETUPS = {
    "pdserve in bf16": (),
    "pdserve with fp8 weights and KV": ("--quantization", "fp8", "--kv-cache-dtype", "fp8_e4m3"),
}
FLAGS = ("--dtype", "bfloat16", "--disable-radix-cache", "--max-total-tokens", 65536)


def replies_of(cluster: Cluster, prompts: list[list[int]], count: int) -> list[dict[str, Any]]:
    status, replies = cluster.call("/generate", generate_body(prompts, count) | {"return_logprob": True}, 900)
    if status != 200:
        raise SystemExit(f"/generate gave {status}: {replies}")
    return replies


@torch.inference_mode()
def score(
    model: Any, prompts: list[list[int]], replies: list[list[int]]
) -> tuple[torch.Tensor, torch.Tensor]:
    """At each place in the replies: the log-probability of the token there, and the likeliest token."""
    logprobs, likeliest = [], []
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = torch.tensor([prompt + reply[:-1]], device=model.device)
        rows = model(tokens, logits_to_keep=len(reply)).logits[0].float().log_softmax(-1).cpu()
        logprobs.append(rows[range(len(reply)), reply])
        likeliest.append(rows.argmax(-1))
    return torch.cat(logprobs), torch.cat(likeliest)


def report(name: str, got: tuple[torch.Tensor, ...], right: tuple[torch.Tensor, ...]) -> None:
    error, same = (got[0] - right[0]).square().mean().sqrt(), (got[1] == right[1]).float().mean()
    print(f"{name}: error {error:.3f} (root mean square), same top token {same:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--longest", type=int, default=3072, help="tokens in the longest prompt")
    parser.add_argument("--tokens", type=int, default=200, help="in each reply")
    given = parser.parse_args()
    text = AutoTokenizer.from_pretrained(given.model).backend_tokenizer.encode("\n".join(topics.values())).ids
    prompts = [
        text[index * len(text) // (given.prompts + 2) :][: given.longest * index // given.prompts]
        for index in range(1, given.prompts + 1)
    ]
    exact, narrow = (
        AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype).to(given.device)
        for dtype in (torch.float32, torch.bfloat16)
    )
    for name, flags in SETUPS.items():
        with Cluster.up(given.model, *FLAGS, "--device", given.device, *flags) as cluster:
            together = replies_of(cluster, prompts, given.tokens)
            alone = [] if flags else [replies_of(cluster, [each], given.tokens)[0] for each in prompts]
        replies = [each["output_ids"] for each in together]
        tokens = [token for each in together for token in each["meta_info"]["output_token_logprobs"]]
        ours = torch.tensor([each[0] for each in tokens]), torch.tensor([each[1] for each in tokens])
        report(name, ours, right := score(exact, prompts, replies))
        if alone:
            same = sum(each["output_ids"] == reply for each, reply in zip(alone, replies, strict=True))
            print(f"{name}: {same} of {len(replies)} replies are the same alone and in a batch")
            report("Transformers in bf16", score(narrow, prompts, replies), right)


if __name__ == "__main__":
    main()
