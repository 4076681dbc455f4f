"""Learns a model's attention layers before its weights are fetched, by running it with weights of zero."""

import hashlib
import inspect
import json
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights

from pdserve.common.errors import UsageError
from pdserve.models.architectures import MOST_LAYERS
from pdserve.models.fallback.config import longest_context, resolve
from pdserve.models.fallback.hooks import MaskRule, route_attention, run_flat
from pdserve.models.fallback.spec import AttentionCall, FallbackSpec, one_line, refusal

log = logging.getLogger(__name__)

PROBE_TOKENS = 3
SMALLEST_HEAD, HEAD_STEP = 16, 8  # of the head sizes that the GPU kernels take
MATMULS = (F.linear, torch.addmm, torch.bmm, torch.matmul, Tensor.matmul)
CONVOLUTIONS = (F.conv1d, F.conv2d)
KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")  # among the options of an attention call
NOT_IN_DIGEST = ("transformers_version", "dtype", "use_cache", "_name_or_path")


def describe(settings: dict[str, Any], context_length: int | None = None) -> FallbackSpec:
    model_class, config = resolve(settings)
    name, text = model_class.__name__, config.get_text_config()
    positions, why_shorter = longest_context(name, config)
    if why_shorter and (context_length or 0) > positions:
        raise refusal(name, why_shorter, f"lower --context-length to {positions}")
    if why_shorter and not context_length:
        log.warning("%s is limited to %d tokens, because %s", name, positions, why_shorter)
    if getattr(text, "num_hidden_layers", 0) > MOST_LAYERS:
        raise refusal(name, f"it has more than {MOST_LAYERS} layers", "check its config.json")
    stored = {key: value for key, value in config.to_dict().items() if key not in NOT_IN_DIGEST}
    probe = _Probe(name, positions)
    try:
        model = _hollow_model(model_class, config)
        body, hidden, vocab_size = probe.run(model)
    except UsageError:
        raise
    except Exception as error:  # from Transformers' code, on a config or a mask that it does not expect
        if MaskRule.__name__ in str(error):
            raise refusal(name, "it changes the attention mask, as for sparse attention or biases") from None
        raise refusal(name, f"a trial run failed ({one_line(error)})") from None
    calls = tuple(probe.calls)
    kv_heads, windows = math.lcm(*(call.kv_heads for call in calls)), {call.window for call in calls} - {None}
    if len(windows) > 1 or any(call.heads % kv_heads for call in calls):
        raise refusal(name, "its layers' windows or KV heads are too unlike to share pages")
    widest = max(SMALLEST_HEAD, *(max(call.key_dim, call.value_dim) for call in calls))
    return FallbackSpec(
        model_type=config.model_type,
        layers=len(calls),
        hidden=hidden,
        intermediate=0,
        heads=max(call.heads for call in calls),
        kv_heads=kv_heads,
        head_dim=-(-widest // HEAD_STEP) * HEAD_STEP,
        vocab_size=vocab_size,
        max_positions=positions,
        norm_eps=0.0,
        rope={},
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        stored_dtype=str(settings.get("dtype") or settings.get("torch_dtype") or "bfloat16"),
        window=next(iter(windows), None),
        full_layers=frozenset(index for index, call in enumerate(calls) if not call.window),
        implementation=f"transformers {transformers.__version__}",
        config_digest=hashlib.sha256(json.dumps(stored, sort_keys=True, default=str).encode()).hexdigest()[
            :16
        ],
        calls=calls,
        body=body,
        parameters=model.num_parameters(),
        settings=settings,
    )


def _hollow_model(model_class: Any, config: Any) -> Any:
    """A model whose every tensor is a view of one zero, so that it takes no memory whatever its size.

    The meta device alone would not do: routing to experts and some kinds of rope read tensors' values.
    """
    with torch.device("meta"):
        model = build(model_class, config, torch.float32, experts_implementation="eager")
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            zeros = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
            setattr(module, name, nn.Parameter(zeros, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.tie_weights()
    return model


def build(model_class: Any, config: Any, dtype: torch.dtype, **options: str) -> Any:
    """A model whose weights are still to be filled."""
    is_causal_lm = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) is model_class
    auto = transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText
    with no_init_weights():
        model = auto.from_config(
            config, dtype=dtype, attn_implementation="eager", trust_remote_code=False, **options
        )
    model.tie_weights()
    return model.eval()


class _Probe(TorchFunctionMode):
    """Records a forward pass's attention calls, and skips its matrix products, which are all zero."""

    def __init__(self, name: str, positions: int) -> None:
        super().__init__()
        self._name, self._positions = name, positions
        self.calls: list[AttentionCall] = []
        self._windows: dict[MaskRule, int | None] = {}

    def run(self, model: Any) -> tuple[str, int, int]:
        """The name of the model's body, the width of its hidden states, and the size of its vocabulary."""
        route_attention(model, self._attend)
        outputs: dict[str, Any] = {}
        for name, module in model.named_modules():
            if name and isinstance(module, transformers.PreTrainedModel):
                module.register_forward_hook(
                    partial(lambda key, _, __, out: outputs.update({key: out}), name)
                )
        with torch.inference_mode(), self:
            logits = run_flat(model, torch.zeros(PROBE_TOKENS), torch.arange(PROBE_TOKENS)).logits
        if not self.calls or not outputs:
            raise refusal(self._name, "its layers do not use Transformers' attention interface")
        *_, body = outputs  # the outermost is the last to return
        if "position_ids" not in inspect.signature(model.get_submodule(body).forward).parameters:
            raise refusal(self._name, "it cannot be told its tokens' positions")
        return body, outputs[body].last_hidden_state.shape[-1], logits.shape[-1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in CONVOLUTIONS:
            raise refusal(self._name, "it has recurrent or convolution layers")
        if func is F.linear:
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        if func in MATMULS and not kwargs:
            return torch.zeros_like(func(*(each.to("meta") for each in args)), device="cpu")
        return func(*args, **kwargs or {})

    def _attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> Tensor:
        extra = [
            name for name, each in options.items() if torch.is_tensor(each) and name not in KNOWN_TENSORS
        ]
        if extra:
            raise refusal(self._name, f"its attention has position biases or is sparse (it takes {extra[0]})")
        if {(len(each), each.shape[2]) for each in (query, key, value)} != {(1, PROBE_TOKENS)}:
            raise refusal(self._name, "its attention does not have one key for each token")
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            raise refusal(self._name, "it has bidirectional attention")
        if not isinstance(attention_mask, MaskRule):
            raise refusal(self._name, "it builds its own attention mask, as for sparse attention or biases")
        if attention_mask not in self._windows:
            try:
                self._windows[attention_mask] = self._window(attention_mask)
            except IndexError:  # the rule looks positions up in a table of the probe's few tokens
                raise refusal(self._name, "its attention mask depends on the kinds of tokens") from None
        call = AttentionCall(
            heads=query.shape[1],
            kv_heads=math.lcm(key.shape[1], value.shape[1]),
            key_dim=key.shape[3],
            value_dim=value.shape[3],
            window=self._windows[attention_mask],
            scale=float(options.get("scaling") or key.shape[3] ** -0.5),
            soft_cap=options.get("softcap"),
            has_sinks=options.get("s_aux") is not None,
        )
        self.calls.append(call)
        return query.new_zeros(1, PROBE_TOKENS, call.heads, call.value_dim)

    def _window(self, rule: MaskRule) -> int | None:
        """Read from the mask over the whole context, since the config's settings mean different things."""
        keys, zero, last = torch.arange(self._positions), torch.tensor(0), self._positions - 1
        window = int(rule.allows(zero, zero, keys[last], keys).sum())
        for query in (0, last // 2, last - 1, last):
            allowed = rule.allows(zero, zero, keys[query], keys).expand(len(keys))
            if allowed[query + 1 :].any():
                raise refusal(self._name, "it has bidirectional attention")
            if not torch.equal(allowed, (keys <= query) & (keys > query - window)):
                raise refusal(self._name, "it has chunked or sparse attention")
        return window if window < self._positions else None
