"""Times offline batches on vLLM as `pdserve bench engine` does, and writes the same fields.

python -m offline_suite FILE ROWS_AS_JSON ENGINE_FLAGS...

With no rows, it only checks the flags.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

ATTEMPTS = 3


def main(file: str, rows: str, *flags: str) -> None:
    import torch
    from triton_cache import count_kernels
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.platforms import current_platform
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(list(flags))
    if not json.loads(rows):
        return
    parsed.disable_log_stats = True  # as in LLM's own defaults
    started = time.monotonic()
    llm = LLM.from_engine_args(EngineArgs.from_cli_args(parsed))
    start_up = time.monotonic() - started
    model, cache = llm.llm_engine.vllm_config.model_config, llm.llm_engine.vllm_config.cache_config
    random = np.random.default_rng(0)

    def run(requests: int, length: int, output: int) -> dict[str, Any]:
        ids = random.integers(model.get_vocab_size(), size=(requests, length)).tolist()
        prompts = [{"prompt_token_ids": each} for each in ids]
        sampling = SamplingParams(temperature=0, max_tokens=output, ignore_eos=True, detokenize=False)
        kernels, start = count_kernels(os.environ), time.perf_counter()
        replies = llm.generate(prompts, sampling, use_tqdm=False)
        seconds, ended_at = time.perf_counter() - start, time.time()
        tokens = [token for reply in replies for token in reply.outputs[0].token_ids]
        if len(tokens) != requests * output:
            sys.exit(f"{requests}x{length}/{output} gave {len(tokens)} tokens, not {requests * output}")
        return {
            "requests": requests,
            "input": length,
            "output": output,
            "seconds": seconds,
            "ended_at": ended_at,
            "distinct_tokens": len(set(tokens)),
            "compiled_kernels": count_kernels(os.environ) - kernels,
        }

    results = []
    for requests, length, output in json.loads(rows):
        # vLLM compiles some kernels at their first use, so it is also warmed at the row's batch size.
        run(requests, min(length, 64), min(output, 8))
        run(min(requests, 8), min(length, 2048), min(output, 8))
        # Other kernels are compiled anew for some numbers of tokens in a step, which only the row itself has.
        attempts: list[dict[str, Any]] = []
        while len(attempts) < ATTEMPTS and all(each["compiled_kernels"] for each in attempts):
            llm.reset_prefix_cache()
            attempts.append(run(requests, length, output))
        results.append(min(attempts, key=lambda each: each["seconds"]))

    dtype = str(model.dtype).removeprefix("torch.")
    kv_dtype = {"auto": dtype, "fp8": "float8_e4m3fn", "fp8_e4m3": "float8_e4m3fn"}
    document = {
        "device": "CPU" if current_platform.is_cpu() else current_platform.get_device_name(),
        "setup": {
            "dtype": dtype,
            "KV dtype": kv_dtype.get(cache.cache_dtype, cache.cache_dtype),
            "quantization": model.quantization or "none",
            "ranks": llm.llm_engine.vllm_config.parallel_config.world_size_across_dp,
            "torch": str(torch.__version__),
        },
        "start_up_seconds": start_up,
        "rows": results,
    }
    Path(file).write_text(json.dumps(document))


if __name__ == "__main__":
    main(*sys.argv[1:])
