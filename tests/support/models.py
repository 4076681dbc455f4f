"""Small seeded models, and Transformers as the reference for them and for the real one."""

import copy
import functools
import json
import shutil
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_TOKENS, TINY_TOKENS = 49152, 4096


def open_model(config):
    """Find or download everything, whether or not it would fit this machine."""
    from pdserve.models.loading.files import describe_model, fetch_weights

    files = describe_model(config)
    if files.source:
        fetch_weights(files.source)
    return files


@functools.cache
def smol_folder():
    from pdserve.common.config.model import ModelConfig

    return open_model(ModelConfig(SMOL)).weights


def make_model(folder, kind="Llama", seed=0, tokenizer=False, shard_size="1GB", **overrides):
    """Save a random model whose weights are large enough for every position and page to matter.

    With `tokenizer` it has SmolLM2's chat template and tokenizer, cut to `vocab_size` if that is given.
    With `tower`, the outer settings of a model with a vision tower, the others describe its text model.
    """
    import torch
    import transformers

    overrides = copy.deepcopy(overrides)  # Transformers edits nested settings in place
    settings = {
        "vocab_size": SMOL_TOKENS if tokenizer else 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    tower = overrides.pop("tower", None)
    if tower:
        outer = getattr(transformers, f"{kind}Config")(text_config=settings | overrides, **tower)
        model, config = transformers.AutoModelForImageTextToText.from_config(outer), outer.text_config
    else:
        config = getattr(transformers, f"{kind}Config")(**settings | overrides)
        model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.2 * noise if "norm" in name else 1.6 * noise / config.hidden_size**0.5
        if name.endswith("sinks"):
            parameter.data = 2 + noise
        elif name.endswith(("router.scale", "per_expert_scale")):
            parameter.data = (1 + 0.2 * noise) * (config.hidden_size**0.5 if "router.scale" in name else 1)
        elif name.endswith("k_norm.weight") and kind.startswith("Gemma4"):  # it has no other softmax scale
            parameter.data *= 1.5 / len(noise) ** 0.5
        elif name.endswith("A_log"):  # so that a head remembers tens of tokens
            parameter.data = -3.5 + 0.5 * noise
        elif name.endswith(("conv1d.weight", "dt_bias", ".D")):
            parameter.data = 0.6 * noise
        elif "norm" in name and kind.startswith(("Qwen3_5", "Qwen3Next")) and "linear_attn" not in name:
            parameter.data = 0.2 * noise  # these models add 1
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2, generator=generator)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2, generator=generator)
    is_cut = tokenizer and config.vocab_size < SMOL_TOKENS
    if is_cut:  # among so few tokens, replies would often end by chance
        model.get_output_embeddings().weight.data[config.eos_token_id] = 0
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copy(smol_folder() / name, folder)
    if is_cut:
        _cut_tokenizer(Path(folder) / "tokenizer.json", config.vocab_size)
    return str(folder)


def _cut_tokenizer(path, size):
    """BPE numbers its tokens in the order of their merges, so the first ones are a tokenizer of their own."""
    tokenizer = json.loads(path.read_text())
    bpe = tokenizer["model"]
    bpe["vocab"] = {token: number for token, number in bpe["vocab"].items() if number < size}
    bpe["merges"] = [merge for merge in bpe["merges"] if merge.replace(" ", "") in bpe["vocab"]]
    path.write_text(json.dumps(tokenizer))


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Reference:
    """Transformers in float32."""

    def __init__(self, model):
        import torch
        import transformers

        path = smol_folder() if model == SMOL else model
        config = transformers.AutoConfig.from_pretrained(path)
        has_tower = hasattr(config, "vision_config")
        auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
        # Only Transformers' eager attention applies a soft cap.
        attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
        self.model = auto.from_pretrained(path, dtype=torch.float32, attn_implementation=attention).eval()
        self.model.generation_config = transformers.GenerationConfig(do_sample=False)
        self._replies = {}

    def logits(self, tokens):
        import torch

        with torch.inference_mode():
            return self.model(torch.tensor([tokens])).logits[0]

    def choices(self, prompt, reply):
        """Its choice at each position of `reply`, in one pass. That equals only its own greedy reply."""
        return self.logits(prompt + reply[:-1])[len(prompt) - 1 :].argmax(-1).tolist()

    def greedy(self, prompt, count):
        """`count` tokens, with end-of-sequence ignored."""
        import torch

        key = tuple(prompt)
        if len(self._replies.get(key, ())) < count:
            tokens = torch.tensor([prompt])
            out = self.model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count)
            self._replies[key] = out[0, len(prompt) :].tolist()
        return self._replies[key][:count]


def random_prompt(seed, length, vocab_size=512):
    import random

    return random.Random(f"{seed}/{length}").choices(range(3, vocab_size), k=length)
