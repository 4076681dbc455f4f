"""The release's Python: `LLM`, the modules that its docs name, and the example of an architecture."""

import dataclasses
import importlib
import importlib.util
import inspect
import json
import sys

import pytest

import pdserve.offline
from tests.compat.pins import IS_RECORDING, assert_kept, pinned
from tests.support.models import Reference, edit_config, make_model, random_prompt

KEYWORDS = pinned("LLM keywords", ".json")
NAMES = {
    "pdserve": ["LLM", "__version__"],
    "pdserve.offline": ["LLM", "Output"],
    "pdserve.common.request": ["Logprob"],
    "pdserve.cli.main": ["main"],
    "pdserve.models.spec": ["ModelSpec", "base_spec", "qwen_window"],
}
MODULES = [
    *("pdserve.__main__", "pdserve.models.architectures", "pdserve.models.blocks", "pdserve.common.messages"),
    *("pdserve.kernels.interface", "pdserve.kernels.reference", "pdserve.kernels.cuda"),
    *("tests.simulation.__main__", "tests.bench.paced_server", "scripts.train_eagle_head"),
]
# The example of docs/models.md, under a name that pdserve does not know.
ARCHITECTURE = """
from dataclasses import replace
from typing import Any

from pdserve.models.spec import ModelSpec, base_spec, qwen_window

NAMES = ("MineForCausalLM", "mine")


def describe(config: dict[str, Any]) -> ModelSpec:
    return replace(base_spec(config, "qwen2"), qkv_bias=True, window=qwen_window(config))
"""


def test_the_documented_paths():
    assert [name for name in MODULES if not importlib.util.find_spec(name)] == []
    for module, names in NAMES.items():
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []


def field_names(value):
    is_dataclass = dataclasses.is_dataclass(value)
    return [field.name for field in dataclasses.fields(value)] if is_dataclass else value.__struct_fields__


@pytest.fixture(scope="module")
def llm(tiny_model):
    """It is given every keyword that the release took."""
    if IS_RECORDING:
        kinds = [vars(pdserve.offline)[f"{name}Config"] for name in ("Model", "Engine", "Api", "Speculation")]
        defaults = {field.name: field.default for kind in kinds for field in dataclasses.fields(kind)}
        KEYWORDS.write_text(json.dumps(defaults, indent=1, sort_keys=True) + "\n")
    return pdserve.LLM(tiny_model, **json.loads(KEYWORDS.read_text()) | {"device": "cpu"})


def test_llm_and_its_outputs(llm):
    (output,) = llm.generate("The sky is", max_tokens=2, logprobs=1, score_prompt=True, ignore_eos=True)
    (reply,) = llm.chat([{"role": "user", "content": "Hello"}], max_tokens=2)
    assert isinstance(output, pdserve.offline.Output)
    assert isinstance(output.logprobs[0], importlib.import_module("pdserve.common.request").Logprob)
    statements = [f"message.{key}" for key in reply.message]
    for name, value in (("Output", output), ("Logprob", output.prompt_logprobs[0])):
        for index, field in enumerate(field_names(value)):
            statements.append(f"{name}.{field} is field {index}, a {type(getattr(value, field)).__name__}")
    for call in (pdserve.LLM, llm.generate, llm.chat):
        for index, each in enumerate(inspect.signature(call).parameters.values()):
            is_rest = each.kind == each.VAR_KEYWORD
            statements.append(f"{call.__name__} takes {'keywords' if is_rest else f'{each.name} at {index}'}")
    assert_kept("LLM", statements)


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_llm_knows_each_option(llm, method):
    """A value that fits no option is refused for its type, where an unknown name is refused as unknown."""
    prompt = "Hello" if method == "generate" else [{"role": "user", "content": "Hello"}]

    def is_known(name):
        try:
            getattr(llm, method)(prompt, {"max_tokens": 1, name: [[[1.5]]]})
        except ValueError as error:
            return "There is no option" not in str(error)
        return True

    assert not is_known("no_such_option")
    if IS_RECORDING:
        kind = pdserve.offline._GenerateOptions if method == "generate" else pdserve.offline.ChatRequest
        names = kind.__struct_fields__
    else:
        names = pinned(f"options of {method}").read_text().split()
    assert_kept(f"options of {method}", filter(is_known, names))


def test_the_example_of_an_architecture_file(tmp_path, monkeypatch):
    from pdserve.models import architectures

    model, prompt = make_model(tmp_path / "model", "Qwen2"), random_prompt("example", 20)
    expected = Reference(model).greedy(prompt, 8)
    edit_config(model, architectures=["MineForCausalLM"], model_type="mine")
    (tmp_path / "mine.py").write_text(ARCHITECTURE)
    monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
    try:
        llm = pdserve.LLM(model, device="cpu", skip_tokenizer_init=True)
    finally:
        sys.modules.pop(f"{architectures.__name__}.mine", None)
    assert llm.generate(prompt, max_tokens=8, temperature=0, ignore_eos=True)[0].token_ids == expected
