import itertools
import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from typer.testing import CliRunner

from pdserve.cli.main import build_app


@pytest.fixture
def pdserve(tmp_path):
    """Runs a command in this process. Returns its JSON, with what it printed under "printed"."""

    def run(*words, name="result", exit_code=0):
        path = tmp_path / f"{name}.json"
        words = [part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])]
        outcome = CliRunner().invoke(build_app(), [*words, "--json", str(path)], catch_exceptions=False)
        assert outcome.exit_code == exit_code, outcome.output
        return {**json.loads(path.read_text()), "printed": outcome.output}

    return run


@pytest.fixture(scope="session")
def tokenizer_file(tmp_path_factory):
    """A small byte-level BPE tokenizer that puts a token before each prompt, as Llama's does."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    words = ["".join(letters) for letters in itertools.product("bdkl", "aeio", "mnrs")]
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([" " + " ".join([*words, "word"])], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer.save(str(path))
    return path
