"""K3 written straight from its equations, in FP64, a token and an expert at a time. It shares no code with k3rl."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)


def stored_tensors(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def reference_logits(folder, ids, leaves=None):
    """`leaves`, if given, receives the weights, so that a caller can read their gradients."""
    c = json.loads((folder / "config.json").read_text())["text_config"]
    linear, w = c["linear_attn_config"], {} if leaves is None else leaves
    for name, x in (stored := stored_tensors(folder)).items():
        if name.endswith("_packed"):
            values = E2M1[torch.stack([x & 15, x >> 4], -1).flatten(1).long()]
            scales = 2.0 ** (stored[name.replace("_packed", "_scale")].double() - 127)
            w[name.removesuffix("_packed")] = values * scales.repeat_interleave(32, 1)
        elif x.is_floating_point():
            w[name] = x.double().requires_grad_(leaves is not None)

    def project(x, name):
        return x @ w[name + ".weight"].T

    def norm(x, name, eps=c["rms_norm_eps"]):
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * w[name + ".weight"]

    def mix(values, name):
        stacked = torch.stack(values)
        return (project(norm(stacked, name + "_norm"), name + "_proj").softmax(0) * stacked).sum(0)

    def mlp(x, name, parts=("gate_proj", "up_proj", "down_proj")):
        a, b = c["activation_situ_beta"], c["activation_situ_linear_beta"]
        g, u = project(x, name + parts[0]), project(x, name + parts[1])
        return project(a * (g / a).tanh() * g.sigmoid() * b * (u / b).tanh(), name + parts[2])

    def kda(x, name):
        heads, d = linear["num_heads"], linear["head_dim"]

        def convolved(letter):
            taps = w[f"{name}{letter}_conv1d.weight"]
            padded = F.pad(project(x, f"{name}{letter}_proj").T, (taps.shape[-1] - 1, 0))
            return F.silu(F.conv1d(padded, taps, groups=len(taps))).T.reshape(-1, heads, d)

        q, k, v = map(convolved, "qkv")
        q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        raw = (project(project(x, name + "f_a_proj"), name + "f_b_proj") + w[name + "dt_bias"]).view(-1, heads, d)
        decay = (linear["gate_lower_bound"] * (w[name + "A_log"][:heads, None].exp() * raw).sigmoid()).exp()
        beta, state, out = project(x, name + "b_proj").sigmoid(), x.new_zeros(heads, d, d), []
        for t in range(len(x)):
            written = beta[t, :, None, None] * k[t, :, :, None]
            state = (torch.eye(d) - written * k[t, :, None]) @ (decay[t, :, :, None] * state) + written * v[t, :, None]
            out.append((q[t, :, None] @ state)[:, 0] / d**0.5)
        normed = norm(torch.stack(out), name + "o_norm").flatten(1)
        return project(project(x, name + "g_proj").sigmoid() * normed, name + "o_proj")

    def mla(x, name):
        heads, own, rank = c["num_attention_heads"], c["qk_nope_head_dim"], c["kv_lora_rank"]
        if c["q_lora_rank"]:
            q = project(norm(project(x, name + "q_a_proj"), name + "q_a_layernorm", 1e-6), name + "q_b_proj")
        else:
            q = project(x, name + "q_proj")
        q, compressed = q.view(len(x), heads, -1), project(x, name + "kv_a_proj_with_mqa")
        kv = project(norm(compressed[:, :rank], name + "kv_a_layernorm", 1e-6), name + "kv_b_proj")
        kv = kv.view(len(x), heads, -1)
        logits = torch.einsum("thd,shd->hts", q[..., :own], kv[..., :own])
        logits = (logits + torch.einsum("thd,sd->hts", q[..., own:], compressed[:, rank:])) / q.shape[-1] ** 0.5
        weights = (logits + torch.full((len(x), len(x)), -torch.inf).triu(1)).softmax(-1)
        out = torch.einsum("hts,shd->thd", weights, kv[..., own:]).flatten(1)
        gate = project(x, name + "g_proj").sigmoid() if c["mla_use_output_gate"] else 1
        return project(gate * out, name + "o_proj")

    def moe(x, name):
        scores, latent, routed = project(x, name + "gate").sigmoid(), project(x, name + "routed_expert_down_proj"), []
        for s, token in zip(scores, latent):
            chosen = (s + w[name + "gate.e_score_correction_bias"]).topk(c["num_experts_per_token"]).indices
            total = sum(s[e] * mlp(token, f"{name}experts.{e}.", ("w1", "w3", "w2")) for e in chosen.tolist())
            routed.append(total * c["routed_scaling_factor"] / (s[chosen].sum() if c["moe_renormalize"] else 1))
        routed = (
            norm(torch.stack(routed), name + "routed_expert_norm") if c["latent_moe_use_norm"] else torch.stack(routed)
        )
        shared = mlp(x, name + "shared_experts.") if c["num_shared_experts"] else 0
        return project(routed, name + "routed_expert_up_proj") + shared

    root = "language_model.model."
    blocks, partial = [], w[root + "embed_tokens.weight"][ids]
    for n in range(c["num_hidden_layers"]):
        layer = f"{root}layers.{n}."
        h = mix([*blocks, partial], layer + "self_attention_res") if blocks else partial
        if n % c["attn_res_block_size"] == 0:
            blocks, partial = [*blocks, partial], 0
        attention = mla if n + 1 in linear["full_attn_layers"] else kda
        partial = partial + attention(norm(h, layer + "input_layernorm"), layer + "self_attn.")
        h = norm(mix([*blocks, partial], layer + "mlp_res"), layer + "post_attention_layernorm")
        is_moe = n >= c["first_k_dense_replace"] and n % c["moe_layer_freq"] == 0
        partial = partial + (moe(h, layer + "block_sparse_moe.") if is_moe else mlp(h, layer + "mlp."))
    return project(norm(mix([*blocks, partial], root + "output_attn_res"), root + "norm"), "language_model.lm_head")
