"""host-return.py URL TOKENS: the time to a first token, computed and then from the host cache.

The worker's KV pool must hold one such prompt but not two, and its host cache all six.
"""

import json
import random
import statistics
import sys
import time

from pdserve.registry.calls import call

PROMPTS = 6


def ask(url: str, prompt: list[int]) -> float:
    body = json.dumps({"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}).encode()
    began = time.perf_counter()
    call("POST", url, "/generate", {"Content-Type": "application/json"}, body)
    return (time.perf_counter() - began) * 1000


def main(url: str, tokens: str) -> None:
    prompts = [random.choices(range(10, 100), k=int(tokens)) for _ in range(PROMPTS)]
    computed, returned = (statistics.median(ask(url, prompt) for prompt in prompts) for _ in range(2))
    time.sleep(1)  # for the worker's next report
    (worker,) = json.loads(call("GET", url, "/workers", {}).body)
    loaded = worker["counters"]["host_pages_loaded"] * worker["page_size"] / PROMPTS
    print(f"computed: {computed:.0f} ms; returned: {returned:.0f} ms, {computed / returned:.1f} times sooner")
    print(f"medians of {PROMPTS} prompts of {tokens} tokens, of which {loaded:.0f} came from the host")


if __name__ == "__main__":
    main(*sys.argv[1:])
