import random
from pathlib import Path

import msgspec
import pytest

from pdserve.bench.results.format import read_result
from pdserve.common.errors import UsageError
from pdserve.sim.profile import Curve, TimedStep
from pdserve.sim.profiling.fit import calibrate, fit_steps
from tests.bench.made_up import made_up_profile


def test_a_curve_interpolates_pads_and_extends():
    curve = Curve([10, 20], [1.0, 3.0])
    assert [curve.at(size) for size in (1, 15, 40)] == [1, 2, 6]
    assert [curve.padded(size) for size in (10, 11, 40)] == [1, 3, 6]


def test_a_fit_predicts_steps_that_it_has_not_seen():
    truth, rng = made_up_profile().steps, random.Random(0)

    def timed(rows, context, chunks):
        return TimedStep(rows, context, chunks, truth.step_ms(rows, context, chunks) * rng.gauss(1, 0.005))

    def mixes(count):
        for _ in range(count):
            rows, chunk = rng.randint(1, 64), (rng.randint(16, 4000), rng.randint(0, 9000))
            yield timed(rows, rows * rng.randint(100, 4000), [chunk])

    samples = [timed(rows, rows * context, []) for rows in (1, 8, 64) for context in (100, 4000, 16000)]
    samples += [timed(0, 0, [(length, at)]) for length in (16, 512, 4096) for at in (0, 4000, 16000)]
    fitted = fit_steps([*samples, *mixes(30)], graph_tokens=0)
    assert max(map(abs, fitted.errors([*mixes(50), timed(20, 50_000, [])]))) < 0.03


def test_calibration_recovers_the_front_ends_overhead(pdserve, tmp_path):
    (path := tmp_path / "profile").write_bytes(
        msgspec.json.encode(made_up_profile(request_ms=3, prompt_token_us=2))
    )
    pdserve("simulate --colocated 1 --concurrency 1 --length-spread 0.9 --output-len 1 --profile", path)
    result = read_result(str(tmp_path / "result.json"))
    with pytest.raises(UsageError, match="lone requests"):
        calibrate(made_up_profile(), result, 8192)
    found = calibrate(made_up_profile(), msgspec.structs.replace(result, simulated=False), 8192)
    assert (found.request_ms, found.prompt_token_us) == pytest.approx((3.4, 2), rel=0.01)


@pytest.mark.slow
def test_a_profile_of_a_real_engine_drives_a_simulation(pdserve, tiny_model, tmp_path):
    sizes = "--device cpu --context-length 256 --max-running-requests 4 --chunked-prefill-size 64"
    made = pdserve("bench profile --model-path", Path(tiny_model), sizes, name="profile")
    assert (made["context_length"], made["kv_bytes_per_token"]) == (256, 2 * 2 * 2 * 16 * 4)
    assert all(sample[3] > 0 for sample in made["samples"])
    profile = tmp_path / "profile.json"
    assert pdserve("bench profile --refit", profile)["steps"] == made["steps"]
    summary = pdserve("simulate --input-len 100 --output-len 9 --num-requests 5 --profile", profile)[
        "summary"
    ]
    assert summary["completed"] == 5
    assert summary["tpot_ms"]["p50"] > 0
