"""vLLM's figures for the standard suite, from another run, and the settings for which they are comparable."""

from collections.abc import Mapping

CARD = "NVIDIA H100 80GB HBM3"
MAX_RUNNING = 256

# By shape and precision, in the suite's order: output tok/s, or input tok/s where the output is 1.
FIGURES = {
    ("8b", "bf16"): (160, 14611, 5705, 1499, 41472, 27444),
    ("8b", "fp8 weights and KV"): (233, 19825, 8048, 2186, 57682, 34589),
    ("0.6b", "bf16"): (642, 33410, 15964, 4359, 327136, 117407),
    ("30b-a3b", "bf16"): (215, 6445, 3170, 941, 60765, 29614),
    ("9b-hybrid", "bf16"): (149, 13768, 5893, 1708, 39026, 35304),
    ("16b-mla", "bf16"): (262, 13710, 8197, 2262, 84029, 56481),
    ("20b-window", "MXFP4"): (312, 17225, 7705, 2766, 74880, 52246),
}
PRECISIONS = {  # by a fingerprint's dtype, quantization and KV dtype
    ("bfloat16", "none", "bfloat16"): "bf16",
    ("bfloat16", "fp8", "float8_e4m3fn"): "fp8 weights and KV",
    ("bfloat16", "mxfp4", "bfloat16"): "MXFP4",
}


def find_peer(shape: str, card: str, fingerprint: Mapping[str, str]) -> tuple[str, tuple[int, ...]] | None:
    """A description of vLLM's run with this shape, card and precision, and its figures, if there was one."""
    precision = PRECISIONS.get((fingerprint["dtype"], fingerprint["quantization"], fingerprint["KV dtype"]))
    if card != CARD or not precision or (shape, precision) not in FIGURES:
        return None
    return f"vLLM 0.26.0, {precision}, one H100 80 GB, recorded on 2026-12-29", FIGURES[shape, precision]
