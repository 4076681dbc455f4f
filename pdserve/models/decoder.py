"""The decoder-only transformer. Llama, Mistral, Qwen2 and Qwen3 differ only in their `ModelSpec`."""

from dataclasses import dataclass

from torch import Tensor

from pdserve.kernels.interface import Attention, Batch, Kernels, Linear, Norm
from pdserve.kernels.reference.linear import stack
from pdserve.models.rope import cos_sin_table
from pdserve.models.spec import ModelSpec
from pdserve.models.weights import Loader


@dataclass
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(self, spec: ModelSpec, loader: Loader, kernels: Kernels, context_length: int) -> None:
        self.spec = spec
        self.kernels = kernels
        self._cos_sin = cos_sin_table(spec.rope, spec.head_dim, context_length).to(loader.device)
        self.embedding = loader.tensor("model.embed_tokens.weight", spec.vocab_size, spec.hidden)
        self.layers = [self._load_layer(loader, f"model.layers.{index}") for index in range(spec.layers)]
        self._final_norm = Norm(loader.tensor("model.norm.weight", spec.hidden), spec.norm_eps)
        self._head = Linear(
            self.embedding
            if spec.tied_embeddings
            else loader.tensor("lm_head.weight", spec.vocab_size, spec.hidden)
        )

    def forward(self, hidden: Tensor, batch: Batch, caches: list[Tensor]) -> None:
        """Turn embedded tokens into their last hidden states, in place."""
        kernels = self.kernels
        kernels.prepare(batch, self.layers[0].attention)
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = kernels.norm_linear(hidden, layer.attention_norm, layer.qkv)
            kernels.linear_add(kernels.attend(qkv, layer.attention, cache, batch), layer.output, hidden)
            kernels.linear_add(
                kernels.norm_gated_linear(hidden, layer.mlp_norm, layer.gate_up), layer.down, hidden
            )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.norm_linear(hidden, self._final_norm, self._head)

    def _load_layer(self, loader: Loader, prefix: str) -> Layer:
        spec = self.spec
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        def norm(name: str, size: int) -> Norm:
            return Norm(loader.tensor(f"{prefix}.{name}.weight", size), spec.norm_eps)

        def linear(name: str, outputs: int, inputs: int, bias: bool) -> Linear:
            return loader.linear(f"{prefix}.{name}_proj", outputs, inputs, bias)

        return Layer(
            attention_norm=norm("input_layernorm", spec.hidden),
            qkv=stack(
                linear("self_attn.q", queries, spec.hidden, spec.qkv_bias),
                linear("self_attn.k", keys, spec.hidden, spec.qkv_bias),
                linear("self_attn.v", keys, spec.hidden, spec.qkv_bias),
            ),
            attention=Attention(
                spec.heads,
                spec.kv_heads,
                spec.head_dim,
                self._cos_sin,
                q_norm=norm("self_attn.q_norm", spec.head_dim) if spec.qk_norm else None,
                k_norm=norm("self_attn.k_norm", spec.head_dim) if spec.qk_norm else None,
                window=spec.window,
            ),
            output=linear("self_attn.o", spec.hidden, queries, spec.output_bias),
            mlp_norm=norm("post_attention_layernorm", spec.hidden),
            gate_up=self.kernels.join_gate_up(
                linear("mlp.gate", spec.intermediate, spec.hidden, spec.mlp_bias),
                linear("mlp.up", spec.intermediate, spec.hidden, spec.mlp_bias),
            ),
            down=linear("mlp.down", spec.hidden, spec.intermediate, spec.mlp_bias),
        )
