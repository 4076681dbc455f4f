"""What quantisation costs in accuracy: a model's perplexity on a text, with and without it.

The text is the prose of Python's own language reference, which every installation has.
"""

import argparse
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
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
FORMATS = (
    *("fp8 by channel", "modelopt fp8", "block fp8", "block fp8 with ue8m0 scales"),
    *("mxfp4", "nvfp4", "int4", "awq", "gptq"),
)


def in_each_format(name: str) -> Iterator[tuple[str, ModelConfig]]:
    """The model, and copies that the tests' writers round to each format, with no calibration."""
    from tests.models.quantized import quantize_model, writers
    from tests.support.models import open_model

    yield "original", ModelConfig(name)
    folder, formats = open_model(ModelConfig(name)).weights, writers(group=64, block=128)
    for label in FORMATS:
        with tempfile.TemporaryDirectory() as scratch:
            quantize_model(folder, Path(scratch) / "model", formats[label])
            yield label, ModelConfig(f"{scratch}/model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--length", type=int, default=4096, help="tokens in a passage")
    parser.add_argument("--formats", action="store_true", help="compare checkpoint formats instead of flags")
    options = parser.parse_args()
    text = "\n".join(topics[name] for name in sorted(topics))
    flags = ((name, ModelConfig(options.model, dtype="bfloat16", **setup)) for name, setup in SETUPS.items())
    for name, model in in_each_format(options.model) if options.formats else flags:
        engine = Engine(
            EngineSettings(model, EngineConfig(max_running_requests=1, max_total_tokens=2 * options.length))
        )
        tokens = Tokenizer.from_str(engine.card.tokenizer_json).encode(text).ids
        starts = range(0, options.passages * options.length, options.length)
        jobs = [
            Job(str(at), tokens[at : at + options.length], Sampling(1, score_prompt_from=1)) for at in starts
        ]
        scores = [logprob.value for _, delta in generate(engine, jobs) for logprob in delta.prompt.logprobs]
        print(f"{name:28} {math.exp(-sum(scores) / len(scores)):.3f} over {len(scores)} tokens", flush=True)


if __name__ == "__main__":
    main()
