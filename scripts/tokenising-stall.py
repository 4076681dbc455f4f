"""The longest gap in a stream while the router tokenises other clients' prompts of 100,000 tokens."""

import itertools
import json
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

from pdserve.bench.micro.router.measure import TEXT, make_script, pdserve_router

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = 100_000
INTERVAL = 0.01


def complete(port: int, **fields: object) -> HTTPResponse:
    body = json.dumps({"model": "bench", **fields}).encode()
    url = f"http://127.0.0.1:{port}/v1/completions"
    return urllib.request.urlopen(urllib.request.Request(url, body, {"content-type": "application/json"}))


def arrivals(port: int, tokens: int) -> list[float]:
    with complete(port, prompt="Go on.", max_tokens=tokens, stream=True) as stream:
        return [time.perf_counter() for line in stream if line.startswith(b"data: {")]


def longest_gap_ms(times: list[float]) -> float:
    return 1000 * max(after - before for before, after in itertools.pairwise(times))


def main() -> None:
    script = make_script(TOKENIZER, INTERVAL)
    prompt = TEXT * -(-PROMPT_TOKENS // len(script.tokens))
    with pdserve_router(script, processes=1) as (_, port), ThreadPoolExecutor(1) as reader:
        print(f"alone: longest gap {longest_gap_ms(arrivals(port, 500)):.1f} ms")
        stream = reader.submit(arrivals, port, 500)
        sent, began = 0, time.perf_counter()
        while not stream.done():
            with complete(port, prompt=prompt, max_tokens=1) as reply:
                tokens = json.load(reply)["usage"]["prompt_tokens"]
            sent += 1
        each = 1000 * (time.perf_counter() - began) / sent
        print(f"beside {sent} prompts of {tokens} tokens, {each:.0f} ms each: ", end="")
        print(f"longest gap {longest_gap_ms(stream.result()):.1f} ms")


if __name__ == "__main__":
    main()
