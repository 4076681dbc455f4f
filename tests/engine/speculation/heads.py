"""An EAGLE-3 head in plain torch, in the published form: entry i is from feature i and token i + 1."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn


class Head(nn.Module):
    """Its parameters have the names of the published checkpoints."""

    def __init__(self, target, token_ids, intermediate=96, norm_before_residual=False):
        super().__init__()
        config, hidden = target.config, target.config.hidden_size
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.dim, self.norm_before_residual = hidden // self.heads, norm_before_residual
        self.embed = target.get_input_embeddings().weight.detach()
        self.config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "hidden_size": hidden,
            "intermediate_size": intermediate,
            "num_hidden_layers": 1,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 2048,
            "rms_norm_eps": 1e-5,
            "vocab_size": config.vocab_size,
            "draft_vocab_size": len(token_ids),
        }

        def linear(inputs, outputs):
            return nn.Linear(inputs, outputs, bias=False)

        attention = {
            "q_proj": linear(2 * hidden, hidden),
            "k_proj": linear(2 * hidden, self.kv_heads * self.dim),
            "v_proj": linear(2 * hidden, self.kv_heads * self.dim),
            "o_proj": linear(hidden, hidden),
        }
        mlp = {name: linear(hidden, intermediate) for name in ("gate_proj", "up_proj")}
        mlp["down_proj"] = linear(intermediate, hidden)
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self.midlayer = nn.ModuleDict(
            {"self_attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp)}
            | {name: nn.RMSNorm(hidden, 1e-5) for name in norms}
        )
        self.fc, self.norm = linear(3 * hidden, hidden), nn.RMSNorm(hidden, 1e-5)
        self.lm_head = linear(hidden, len(token_ids))
        self.register_buffer("d2t", token_ids - torch.arange(len(token_ids)))
        self.register_buffer(
            "t2d", torch.zeros(config.vocab_size, dtype=torch.bool).index_fill(0, token_ids, True)
        )

    def forward(self, hidden, tokens):
        """[..., entries, hidden], for the entries of whole sequences."""
        layer, attention = self.midlayer, self.midlayer.self_attn
        normed = layer.hidden_norm(hidden)
        joined = torch.cat([layer.input_layernorm(self.embed[tokens]), normed], -1)
        q, k, v = (
            attention[f"{x}_proj"](joined).unflatten(-1, (-1, self.dim)).transpose(-2, -3) for x in "qkv"
        )
        mixed = F.scaled_dot_product_attention(
            self._rotate(q), self._rotate(k), v, is_causal=True, enable_gqa=True
        )
        hidden = normed if self.norm_before_residual else hidden
        hidden = hidden + attention.o_proj(mixed.transpose(-2, -3).flatten(-2))
        x = layer.post_attention_layernorm(hidden)
        return hidden + layer.mlp.down_proj(F.silu(layer.mlp.gate_proj(x)) * layer.mlp.up_proj(x))

    def logits(self, hidden):
        return self.lm_head(self.norm(hidden))

    @torch.inference_mode()
    def drafts(self, target, tokens, count, taps=None):
        """Greedy, with no cache."""
        hidden, tokens = self.fc(tapped(target, tokens[:-1], taps)[0]), list(tokens)
        for _ in range(count):
            out = self(hidden, torch.tensor(tokens[1:]))[-1:]
            best = int(self.logits(out).argmax())
            hidden, tokens = torch.cat([hidden, out]), [*tokens, best + int(self.d2t[best])]
        return tokens[-count:]

    def save(self, folder, state_dict=False, **config):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config | config))
        if state_dict:
            torch.save(self.state_dict(), folder / "pytorch_model.bin")
        else:
            save_file(self.state_dict(), folder / "model.safetensors")
        return str(folder)

    def _rotate(self, x):
        frequencies = 10000.0 ** -(torch.arange(0, self.dim, 2) / self.dim)
        angles = torch.outer(torch.arange(x.shape[-2]), frequencies)
        low, high = x.chunk(2, -1)
        return torch.cat(
            [low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1
        )


def tapped(target, tokens, taps=None):
    """The inputs of a Transformers model's three tapped layers side by side, and its last hidden states."""
    layers = target.config.num_hidden_layers
    with torch.no_grad():
        states = target.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([states[index][0] for index in taps or (2, layers // 2, layers - 3)], -1), states[-1][0]


def random_head(target, token_ids, seed=0, **options):
    """With weights large enough for every entry and position to matter."""
    head, generator = Head(target, torch.tensor(token_ids), **options), torch.Generator().manual_seed(seed)
    for name, parameter in head.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + 0.2 * noise if "norm" in name else 1.6 * noise / parameter.shape[1] ** 0.5
    return head
