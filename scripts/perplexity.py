"""What fp8 costs in accuracy: a model's perplexity on a text, with and without it.

The text is the prose of Python's own language reference, which every installation has.
"""

import argparse
import math
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.request import Job, Sampling
from pdserve.engine.batch import generate
from pdserve.engine.engine import Engine, EngineSettings

SETUPS = {
    "bf16": {},
    "fp8 KV cache": {"kv_cache_dtype": "fp8_e4m3"},
    "fp8 weights": {"quantization": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--length", type=int, default=4096, help="tokens in a passage")
    options = parser.parse_args()
    text = "\n".join(topics[name] for name in sorted(topics))
    for name, setup in SETUPS.items():
        model = ModelConfig(options.model, dtype="bfloat16", **setup)
        engine = Engine(
            EngineSettings(model, EngineConfig(max_running_requests=1, max_total_tokens=2 * options.length))
        )
        tokens = Tokenizer.from_str(engine.card.tokenizer_json).encode(text).ids
        starts = range(0, options.passages * options.length, options.length)
        jobs = [
            Job(str(at), tokens[at : at + options.length], Sampling(1, score_prompt_from=1)) for at in starts
        ]
        scores = [logprob.value for _, delta in generate(engine, jobs) for logprob in delta.prompt.logprobs]
        print(f"{name:14} {math.exp(-sum(scores) / len(scores)):.3f} over {len(scores)} tokens", flush=True)


if __name__ == "__main__":
    main()
