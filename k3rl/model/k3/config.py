"""The sizes of a K3 model, and their spelling in the release's `config.json`."""

from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self

from k3rl.errors import InputError
from k3rl.images import MERGE, Sight

_LINEAR = "linear_attn_config."
# Settings for which the release's value is the only one implemented.
_FIXED = {
    "hidden_act": "situ",
    "mla_use_nope": True,
    "moe_router_activation_func": "sigmoid",
    "num_expert_group": 1,
    "topk_group": 1,
    "tie_word_embeddings": False,
    _LINEAR + "use_full_rank_gate": True,
}
_FIXED_VISION = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "patch_embed_proj_bias": False,
    "merge_kernel_size": [MERGE, MERGE],
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "format": "mxfp4-pack-quantized",
            "targets": ["Linear"],
            "input_activations": None,
            "output_activations": None,
            "weights": {
                "type": "float",
                "num_bits": 4,
                "strategy": "group",
                "group_size": 32,
                "symmetric": True,
                "dynamic": False,
                "scale_dtype": "torch.uint8",
            },
        }
    },
    "ignore": [
        "re:.*self_attn.*",
        "re:.*shared_experts.*",
        r"re:.*mlp\.(gate|up|gate_up|down)_proj.*",
        "re:.*lm_head.*",
        "re:.*vision_tower.*",
        "re:.*mm_projector.*",
    ],
}


def _key(name: str, default: Any = MISSING, least: int = 1) -> Any:
    return field(default=default, metadata={"key": name, "least": least})


def _keys(config: Any) -> list[Field[Any]]:
    return [spec for spec in fields(config) if spec.metadata]


def _check(config: Any) -> None:
    for spec in _keys(config):
        value, least = getattr(config, spec.name), spec.metadata["least"]
        if spec.type is float:
            wanted, right = "a number", type(value) in (int, float)
        elif spec.type is bool:
            wanted, right = "true or false", isinstance(value, bool)
        elif spec.name == "mla_layers":
            wanted = f"a list of layers from 1 to {config.layers}"
            right = isinstance(value, tuple) and all(n in range(1, config.layers + 1) for n in value)
        else:
            wanted = f"a whole number of at least {least}"
            right = (type(value) is int and value >= least) or (value is None and spec.name == "q_rank")
        if not right:
            raise InputError(f"{spec.metadata['key']} must be {wanted}, not {value!r}.")


def _read(kind: type, section: str, flat: dict[str, Any], fixed: dict[str, Any]) -> dict[str, Any]:
    for key, only in fixed.items():
        if flat.get(key, only) != only:
            raise InputError(f"{section}.{key} is {flat[key]!r}, but K3 uses {only!r}.")
    sizes: dict[str, Any] = {}
    for spec in _keys(kind):
        value = flat.get(spec.metadata["key"], spec.default)
        if value is MISSING:
            raise InputError(f"{section}.{spec.metadata['key']} is missing.")
        sizes[spec.name] = tuple(value) if isinstance(value, list) else value
    return sizes


def _spelt(config: Any) -> dict[str, Any]:
    return {spec.metadata["key"]: getattr(config, spec.name) for spec in _keys(config)}


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    hidden: int = _key("vt_hidden_size")
    layers: int = _key("vt_num_hidden_layers")
    heads: int = _key("vt_num_attention_heads")
    qkv_width: int = _key("qkv_hidden_size")
    mlp_width: int = _key("vt_intermediate_size")
    patch: int = _key("patch_size", 14)
    rows: int = _key("init_pos_emb_height", 64)  # of the table of positions
    columns: int = _key("init_pos_emb_width", 64)
    frames: int = _key("init_pos_emb_time", 4)  # the most that are pooled
    projector_eps: float = _key("projector_ln_eps", 1e-5)

    def __post_init__(self) -> None:
        _check(self)
        if self.qkv_width % (4 * self.heads) or self.hidden % 2:
            raise InputError("vt_hidden_size must be even, and qkv_hidden_size a multiple of 4 times the heads.")

    @property
    def sight(self) -> Sight:
        return Sight.of(self.patch, self.frames)

    @classmethod
    def from_release(cls, document: dict[str, Any]) -> Self | None:
        section = document.get("vision_config")
        return cls(**_read(cls, "vision_config", section, _FIXED_VISION)) if isinstance(section, dict) else None


@dataclass(frozen=True, kw_only=True)
class K3Config:
    vocab_size: int = _key("vocab_size")
    hidden: int = _key("hidden_size")
    layers: int = _key("num_hidden_layers")
    res_block: int = _key("attn_res_block_size")
    norm_eps: float = _key("rms_norm_eps", 1e-5)
    context_length: int = _key("max_position_embeddings", 1_048_576)

    mla_layers: tuple[int, ...] = _key(_LINEAR + "full_attn_layers")  # counted from 1; the rest are KDA
    kda_heads: int = _key(_LINEAR + "num_heads")
    kda_head_dim: int = _key(_LINEAR + "head_dim")
    conv_width: int = _key(_LINEAR + "short_conv_kernel_size", 4, least=2)
    gate_bound: float = _key(_LINEAR + "gate_lower_bound", -5.0)

    mla_heads: int = _key("num_attention_heads")
    q_rank: int | None = _key("q_lora_rank")
    kv_rank: int = _key("kv_lora_rank")
    key_dim: int = _key("qk_nope_head_dim")
    shared_key_dim: int = _key("qk_rope_head_dim")
    value_dim: int = _key("v_head_dim")
    mla_gate: bool = _key("mla_use_output_gate", True)

    dense_layers: int = _key("first_k_dense_replace", 1, least=0)
    dense_width: int = _key("intermediate_size")
    moe_every: int = _key("moe_layer_freq", 1)
    experts: int = _key("num_experts")
    experts_per_token: int = _key("num_experts_per_token")
    shared_experts: int = _key("num_shared_experts", least=0)
    expert_width: int = _key("moe_intermediate_size")
    latent: int = _key("routed_expert_hidden_size")
    latent_norm: bool = _key("latent_moe_use_norm", True)
    renormalize: bool = _key("moe_renormalize", True)
    routed_scale: float = _key("routed_scaling_factor", 1.0)
    gate_limit: float = _key("activation_situ_beta", 4.0)
    up_limit: float = _key("activation_situ_linear_beta", 25.0)

    vision: VisionConfig | None = None

    def __post_init__(self) -> None:
        _check(self)
        if not -10 <= self.gate_bound < 0:
            raise InputError(f"{_LINEAR}gate_lower_bound must be negative and at least -10.")
        if self.experts_per_token > self.experts:
            raise InputError("num_experts_per_token cannot exceed num_experts.")

    @property
    def situ(self) -> tuple[float, float]:
        return self.gate_limit, self.up_limit

    def is_moe(self, layer: int) -> bool:
        return layer >= self.dense_layers and layer % self.moe_every == 0

    @classmethod
    def from_release(cls, document: dict[str, Any]) -> Self:
        """Read a parsed `config.json`."""
        text = document.get("text_config")
        if not isinstance(text, dict):
            raise InputError("text_config is missing.")
        flat = text | {_LINEAR + key: value for key, value in (text.get(_LINEAR[:-1]) or {}).items()}
        config = cls(**_read(cls, "text_config", flat, _FIXED), vision=VisionConfig.from_release(document))
        if sorted(flat.get(_LINEAR + "kda_layers", config._kda_layers())) != config._kda_layers():
            raise InputError("kda_layers and full_attn_layers must together name each layer once.")
        return config

    def to_release(self) -> dict[str, Any]:
        """A `config.json` for a model of these sizes."""
        flat = _FIXED | _spelt(self)
        linear = {key.removeprefix(_LINEAR): flat.pop(key) for key in list(flat) if key.startswith(_LINEAR)}
        linear |= {"full_attn_layers": list(self.mla_layers), "kda_layers": self._kda_layers()}
        text = {
            "architectures": ["KimiLinearForCausalLM"],
            "model_type": "kimi_linear",
            "num_key_value_heads": self.mla_heads,
            "topk_method": "noaux_tc",
            "use_grouped_topk": True,
            _LINEAR[:-1]: linear,
        }
        document = {
            "architectures": ["KimiK3ForConditionalGeneration"],
            "model_type": "kimi_k3",
            "tie_word_embeddings": False,
            "text_config": text | flat,
        }
        if vision := self.vision:
            widths = {"mm_hidden_size": vision.hidden, "text_hidden_size": self.hidden}
            document["vision_config"] = _FIXED_VISION | _spelt(vision) | widths
        return document

    def _kda_layers(self) -> list[int]:
        return [n for n in range(1, self.layers + 1) if n not in self.mla_layers]
