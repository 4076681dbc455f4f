"""Completions with a `suffix`."""

import pytest
from tokenizers import Tokenizer

DEEPSEEK = [f"<\uff5cfim\u2581{name}\uff5c>" for name in ("begin", "hole", "end")]


def add_tokens(api, names):
    tokenizer = Tokenizer.from_str(api.tokenizer.to_str())
    tokenizer.add_tokens(names)
    api.change_card(tokenizer_json=tokenizer.to_str())
    return tokenizer


@pytest.mark.parametrize(
    "parts",
    [
        ["<|fim_prefix|>", "One {0}", "<|fim_suffix|>", " five", "<|fim_middle|>"],
        ["<fim_prefix>", "One {0}", "<fim_suffix>", " five", "<fim_middle>"],
        [DEEPSEEK[0], "One {0}", DEEPSEEK[1], " five", DEEPSEEK[2]],
        ["[SUFFIX]", " five", "[PREFIX]", "One {0}"],
    ],
)
def test_the_prompt_has_the_models_layout_and_the_reply_is_the_middle(api, parts):
    tokenizer = add_tokens(api, [*parts[::2], "<|file_sep|>"])
    api.say(" two", tokenizer.token_to_id("<|file_sep|>"))
    (choice,) = api.client.completions.create(model="any", prompt="One {0}", suffix=" five").choices
    assert (choice.text, choice.finish_reason) == (" two", "stop")
    assert api.backend.jobs[0].prompt == [token for part in parts for token in tokenizer.encode(part).ids]


def test_a_suffix_that_cannot_be_served_is_refused(api):
    def refusal(**body):
        error = api.post("/v1/completions", **{"prompt": "One", "suffix": "two"} | body).json()["error"]
        assert (error["code"], error["param"]) == (400, "suffix")
        return error["message"]

    assert "fill-in-the-middle" in refusal()
    assert api.post("/v1/completions", prompt="One", suffix="").status_code == 200
    add_tokens(api, ["[SUFFIX]", "[PREFIX]"])
    assert "echo" in refusal(echo=True) and "token ids" in refusal(prompt=[5, 6])
