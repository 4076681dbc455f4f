"""An engine in the test's own process."""

from collections import defaultdict

from pdserve.common.config.engine import EngineConfig
from pdserve.common.config.model import ModelConfig
from pdserve.common.config.speculation import SpeculationConfig
from pdserve.common.request import Job, Sampling
from pdserve.engine.batch import generate
from pdserve.engine.engine import Engine, EngineSettings


def start_engine(folder, device="cpu", group=None, before_launch=None, **settings):
    own = {key: settings.pop(key) for key in list(settings) if key in ModelConfig.__dataclass_fields__}
    drafting = {
        key: settings.pop(key) for key in list(settings) if key in SpeculationConfig.__dataclass_fields__
    }
    small = {"page_size": 16, "chunked_prefill_size": 48, "max_total_tokens": 2048, "max_running_requests": 8}
    model = ModelConfig(str(folder), **{"dtype": "float32", "skip_tokenizer_init": True} | own)
    return Engine(
        EngineSettings(model, EngineConfig(device, **small | settings), SpeculationConfig(**drafting)),
        group,
        before_launch,
    )


def run(engine, prompts, count, **sampling):
    """Each prompt's deltas."""
    jobs = [Job(str(index), prompt, Sampling(count, **sampling)) for index, prompt in enumerate(prompts)]
    deltas = defaultdict(list)
    for name, delta in generate(engine, jobs):
        deltas[name].append(delta)
    return [deltas[job.id] for job in jobs]


def replies(engine, prompts, count, **sampling):
    return [[delta.tokens[0] for delta in deltas] for deltas in run(engine, prompts, count, **sampling)]


def record_logits(engine):
    """A list that gains the first row of every step's logits."""
    rows, logits = [], engine.runner.model.logits

    def recording(hidden):
        out = logits(hidden)
        rows.append(out[0].float().cpu())
        return out

    engine.runner.model.logits = recording
    engine.runner._sampling_graphs = {}  # replaying one would compute the logits without calling Python
    return rows
