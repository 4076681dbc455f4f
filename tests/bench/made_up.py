"""A profile with round numbers, so that a test can work out what a simulation must give."""

from pdserve.sim.profile import Curve, Profile, StepModel


def made_up_profile(pool_tokens=400_000, key_ns=40.0, **fields):
    """A decode step takes 5 ms and `key_ns` a key; any other takes 5 ms and 0.02 ms a token."""
    attention = Curve([1, 8192], [key_ns / 50, key_ns / 50 * 8192])
    steps = StepModel(
        graph_tokens=0,
        decode_ms=Curve([1, 256], [5.0, 5.0]),
        decode_key_ns=Curve([1], [key_ns]),
        mixed_ms=Curve([1, 100_001], [5.02, 2005.02]),
        graph_key_ns=attention,
        eager_key_ns=attention,
        mixed_key_ns=key_ns,
        mixed_row_us=0.0,
        mixed_chunk_us=0.0,
    )
    return Profile(
        model="made-up",
        device="none",
        software="none",
        context_length=131072,
        pool_tokens=pool_tokens,
        kv_bytes_per_token=125_000,
        steps=steps,
        **fields,
    )
