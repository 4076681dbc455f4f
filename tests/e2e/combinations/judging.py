"""Whether a row's replies are right, by their log-probabilities."""

import re
from dataclasses import replace
from statistics import median

import torch

from tests.e2e.combinations.features import LAYOUTS, ROUNDING
from tests.e2e.combinations.scenario import BANNED

TOLERANCE = {"cpu": 2e-3, "cuda": 1e-2}  # of every token
NOISE, NOISY_PASSES = 5e-6, 10
# Rounding to fp8 turns the last bit of a sum into a whole step, which can change a token's experts. So these
# bound the median of each worker's part of a reply. Each rank scales its own share of fp8 activations.
KV_TOLERANCE, BF16_TOLERANCE, ACTIVATION_TOLERANCE = 0.05, 0.15, 0.7


def transformers_logprobs(reference, ask):
    if ask.images:
        return reference.logprobs(ask.prompt, ask.tokens, ask.images)
    return reference.logits(ask.prompt + ask.tokens[:-1])[len(ask.prompt) - 1 :].log_softmax(-1)


def errors_in_one_pass(ask, reference):
    """In a greedy reply, a token that is not the likeliest is an error too."""
    rows = transformers_logprobs(reference, ask)
    right = rows[range(len(rows)), ask.tokens]
    errors = (right - torch.tensor(ask.logprobs)).abs()
    if ask.sampling.keys() == {"logit_bias"}:
        errors = errors.maximum(rows[:, BANNED.stop :].amax(-1) - right)
    return errors


def against_transformers(ask, reference, tolerance):
    """Each token's error.

    Among so many tokens, some have two experts whose scores differ only in the last bits, and either choice
    is right. Noise of that size makes Transformers take the other, but cannot explain a real error.
    """
    errors, random = errors_in_one_pass(ask, reference), torch.Generator().manual_seed(0)

    def add_noise(_, __, embedded):
        return embedded * (1 + NOISE * torch.randn(embedded.shape, generator=random))

    with reference.model.get_input_embeddings().register_forward_hook(add_noise):
        for _ in range(NOISY_PASSES):
            if errors.max() > tolerance >= errors.median():
                errors = errors.minimum(errors_in_one_pass(ask, reference))
    return errors.tolist()


def against_worker(ask, plain):
    """Each token's error, against a worker that computes the prompt and the reply in one go."""
    scoring = {"logprob_start_len": len(ask.prompt) - 1, "cache_salt": "scoring"}
    status, reply = plain.call("/generate", ask.body(ask.prompt + ask.tokens, 1) | scoring)
    assert status == 200, reply
    scores = [each[0] for each in reply["meta_info"]["input_token_logprobs"][1:]]
    return [abs(ours - right) for ours, right in zip(ask.logprobs, scores, strict=True)]


def judge(scenario, checkpoints, device):
    row, asks = scenario.row, scenario.asks
    is_exact = ROUNDING.isdisjoint(row.values()) and not scenario.is_narrow
    if is_exact:
        references = {each: checkpoints.reference(row, each) for each in {ask.is_adapted for ask in asks}}
        tolerance, summary = TOLERANCE[device], max
    else:
        plain = scenario.start_plain_worker()
        differs = row["weights"] in ROUNDING and "tp_size" in LAYOUTS[row["layout"]]
        usual = BF16_TOLERANCE if scenario.is_narrow else KV_TOLERANCE
        tolerance, summary = ACTIVATION_TOLERANCE if differs else usual, median

    def compare(ask):
        """The worst part's error, and each token's."""
        if is_exact:
            each = against_transformers(ask, references[ask.is_adapted], tolerance)
        else:
            each = against_worker(ask, plain)
        return max(summary(each[part]) for part in ask.parts), each

    worst, errors, ask = max(((*compare(ask), ask) for ask in asks), key=lambda each: each[0])
    # The comparison must be able to fail: here the prompt is reversed.
    control = max(
        compare(replace(each, prompt=each.prompt[::-1]))[0] for each in asks[-3:] if not each.images
    )
    print(f"errors up to {worst:.2g}, and {control:.2g} after a wrong prompt")
    assert worst < tolerance < control, (
        f"request {asks.index(ask)}, of {len(ask.prompt)} tokens, moved at {ask.moves}: "
        + " ".join(f"{each:.1g}" for each in errors)
    )
    for ask in asks:
        assert "regex" not in ask.sampling or re.fullmatch("([a-z]{1,6} )*[a-z]{0,6}", ask.text), ask.text
        assert row["mode"] != "deterministic" or not any(against_worker(ask, scenario.rig)), "a bit differs"
