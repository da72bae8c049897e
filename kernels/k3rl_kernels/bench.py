"""Times each kernel at K3's shapes beside its peers and the roofline. It needs only torch and triton:

PYTHONPATH=kernels python -m k3rl_kernels.bench
"""

import importlib
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import k3rl_kernels as kernels
from k3rl_kernels import MXFP4, MXFP8, eager

Run = Callable[[], object]


@dataclass(frozen=True)
class Shapes:
    """The release's, with the experts that one of 16 ranks holds."""

    tokens: int = 4096
    decoding: int = 256
    hidden: int = 7168
    heads: int = 96
    head_dim: int = 128
    experts: int = 56
    chosen: int = 16
    latent: int = 3584
    expert_width: int = 3072
    blocks: int = 9
    vocab: int = 163_840
    dtype: torch.dtype = torch.bfloat16


TINY = Shapes(16, 2, 32, 1, 16, 2, 2, 32, 32, 2, 64, torch.float32)  # only to see that everything runs


@dataclass
class Case:
    """`flops` and `moved` (bytes) are the least that any implementation needs."""

    name: str
    ours: Run
    flops: float
    moved: float
    peers: dict[str, Run] = field(default_factory=dict)


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def _compile(function: Any) -> Any:
    """Anew for each shape, since code for any shape is slower."""
    return torch.compile(function, dynamic=False)


def _with_backward(forward: Callable[..., Any], *inputs: Tensor) -> Run:
    def run() -> object:
        out = forward(*inputs)
        out = out[0] if isinstance(out, tuple) else out
        return torch.autograd.grad(out, inputs, out.detach())

    return run


class Cases:
    def __init__(self, shapes: Shapes, device: str, compiler: Callable[[Any], Any] = _compile) -> None:
        self.shapes = shapes
        self.device = device
        self.compile = compiler
        self.size = shapes.dtype.itemsize

    def __iter__(self) -> Iterator[Case]:
        """Those that a step spends most time in come first, in case the time runs out."""
        for family in self._kda, self._experts, self._logprobs, self._attn_res, self._mx:
            yield from family()

    def _random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, device=self.device, dtype=self.shapes.dtype)).requires_grad_()

    def _fla(self, module: str) -> Any:
        return _optional(f"fla.ops.{module}") if self.device == "cuda" and torch.cuda.is_available() else None

    def _mx(self) -> Iterator[Case]:
        x = self._random(self.shapes.tokens * self.shapes.chosen, self.shapes.latent).detach()
        ao = _optional("torchao.prototype.mx_formats.mx_tensor")
        for fmt, element in (MXFP4, torch.float4_e2m1fn_x2), (MXFP8, torch.float8_e4m3fn):
            moved = x.numel() * (self.size + (fmt.bits + 0.25) / 8)
            packed = kernels.quantize(x, fmt)
            peers: dict[str, Run] = {"compiled PyTorch": partial(self.compile(eager.quantize), x, fmt)}
            if ao:
                peers["compiled torchao"] = partial(
                    self.compile(ao.to_mx), x, element, 32, ao.ScaleCalculationMode.EVEN
                )
            yield Case(f"quantize MXFP{fmt.bits}", partial(kernels.quantize, x, fmt), 0, moved, peers)
            peers = {"compiled PyTorch": partial(self.compile(eager.dequantize), packed, x.dtype)}
            if ao:
                typed = packed.data if fmt is MXFP4 else packed.data.view(element)
                peers["compiled torchao"] = partial(
                    self.compile(ao.to_dtype), typed, packed.scale.view(torch.float8_e8m0fnu), element, 32, x.dtype
                )
            yield Case(f"dequantize MXFP{fmt.bits}", partial(kernels.dequantize, packed, x.dtype), 0, moved, peers)

    def _experts(self) -> Iterator[Case]:
        """We get packed weights. The peer gets them already decoded, in four times the memory."""
        s = self.shapes
        master = self._random(s.experts, 2 * s.expert_width, s.latent, scale=0.02)
        packed = kernels.quantize(master, MXFP4)
        rounded = kernels.dequantize(packed, s.dtype).requires_grad_()

        def glu(both: Tensor) -> Tensor:
            gate, up = both.float().chunk(2, -1)
            return (100 * (gate / 4).tanh() * gate.sigmoid() * (up / 25).tanh()).to(both.dtype)

        def straight_through(x: Tensor) -> Tensor:
            return x + (eager.fake_quantize(x.detach(), MXFP8) - x.detach())

        fake, activate = self.compile(straight_through), self.compile(glu)

        def peer(counts: Tensor, x: Tensor, weight: Tensor) -> Tensor:
            return activate(F.grouped_mm(fake(x), weight.mT, offs=counts.cumsum(0, dtype=torch.int32)))

        def ours(counts: Tensor, x: Tensor, master: Tensor) -> Tensor:
            return kernels.grouped_matmul(x, counts, packed, master=master, mxfp8=True, situ=(4.0, 25.0))

        for name, tokens in ("experts, decoding", s.decoding), ("experts", s.tokens):
            x = self._random(tokens * s.chosen, s.latent)
            counts = master.new_zeros(s.experts, dtype=torch.long)
            counts.scatter_add_(0, torch.randint(s.experts, (len(x),), device=self.device), counts.new_ones(len(x)))
            flops = 2 * len(x) * master[0].numel()
            moved = self.size * (x.numel() + len(x) * s.expert_width) + master.numel() / 2
            peers: dict[str, Run] = {"PyTorch grouped_mm": partial(torch.no_grad()(peer), counts, x, rounded)}
            yield Case(name, partial(torch.no_grad()(ours), counts, x.detach(), master), flops, moved, peers)
        peers = {"PyTorch grouped_mm": _with_backward(partial(peer, counts), x, rounded)}
        training = _with_backward(partial(ours, counts), x, master)
        yield Case("experts + backward", training, 3 * flops, 3 * moved + master.nbytes, peers)

    def _kda_inputs(self, tokens: int) -> list[Tensor]:
        q, k, v, g = (self._random(tokens, self.shapes.heads, self.shapes.head_dim) for _ in range(4))
        inputs = F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, -5 * g.float().sigmoid(), g[..., 0].sigmoid()
        return [x.detach().requires_grad_() for x in inputs]

    def _kda(self) -> Iterator[Case]:
        s = self.shapes
        fla = self._fla("kda")
        inputs = self._kda_inputs(s.tokens)
        state = torch.zeros(s.decoding, s.heads, s.head_dim, s.head_dim, device=self.device)
        # Compiling this one would unroll its loop over the chunks.
        peers = {"PyTorch": _with_backward(lambda *x: eager.chunk_kda(*x, state[:1], (s.tokens,)), *inputs)}  # type: ignore[call-arg]
        if fla:
            chunked = partial(fla.chunk_kda, scale=1.0, safe_gate=True, lower_bound=-5.0)
            peers["fla"] = _with_backward(lambda *x: chunked(*(part[None] for part in x)), *inputs)
        ours = _with_backward(partial(kernels.chunk_kda, lengths=[s.tokens]), *inputs)
        moved = 3 * sum(x.nbytes for x in inputs) + 2 * inputs[2].nbytes
        yield Case("chunkwise KDA + backward", ours, 18 * inputs[0].numel() * s.head_dim, moved, peers)

        q, k, v, g, beta = (x.detach() for x in self._kda_inputs(s.decoding))
        step = q, k, v, g, beta
        peers = {"compiled PyTorch": partial(self.compile(eager.recurrent_kda), *step, state)}
        if fla:
            batch = (x[:, None] for x in step)
            peers["fla"] = partial(
                fla.fused_recurrent_kda, *batch, scale=1.0, initial_state=state, output_final_state=True
            )
        yield Case(
            "recurrent KDA",
            partial(kernels.recurrent_kda, *step, state),
            6 * state.numel(),
            2 * state.nbytes,
            peers,
        )

    def _attn_res(self) -> Iterator[Case]:
        s = self.shapes
        query = self._random(s.hidden, scale=0.02).detach().float().requires_grad_()
        values = [self._random(s.tokens, s.hidden) for _ in range(s.blocks)]

        def plain(query: Tensor, *values: Tensor) -> Tensor:
            stacked = torch.stack(values).float()
            weights = (F.rms_norm(stacked, query.shape, eps=1e-5) * query).sum(-1, keepdim=True).softmax(0)
            return (weights * stacked).sum(0).to(values[0].dtype)

        peers = {"compiled PyTorch": _with_backward(self.compile(plain), query, *values)}
        fla = self._fla("attnres")
        if fla:
            ones = torch.ones_like(query)
            peers["fla"] = _with_backward(lambda q, *v: fla.fused_attnres(q, v, ones, rms_eps=1e-5), query, *values)
        ours = _with_backward(lambda q, *v: kernels.attn_res_mix(v, q, 1e-5), query, *values)
        yield Case("AttnRes mix + backward", ours, 0, (3 * s.blocks + 2) * values[0].nbytes, peers)

    def _logprobs(self) -> Iterator[Case]:
        s = self.shapes
        hidden, head = self._random(s.tokens, s.hidden), self._random(s.vocab, s.hidden, scale=0.02)
        targets = torch.randint(s.vocab, (s.tokens,), device=self.device)

        def plain(hidden: Tensor, head: Tensor) -> Tensor:
            return -F.cross_entropy((hidden @ head.T).float(), targets, reduction="none")

        ours, peer = partial(kernels.token_logprobs, targets=targets), self.compile(plain)
        flops = 2 * s.tokens * head.numel()
        moved = head.nbytes + hidden.nbytes
        frozen = hidden.detach(), head.detach()
        yield Case(
            "log-probabilities", partial(ours, *frozen), flops, moved, {"compiled PyTorch": partial(peer, *frozen)}
        )
        peers = {"compiled PyTorch": _with_backward(peer, hidden, head)}
        yield Case("log-probabilities + backward", _with_backward(ours, hidden, head), 3 * flops, 3 * moved, peers)


def _time_case(case: Case, milliseconds: Callable[[Run], float], roofline: float) -> dict[str, Any]:
    ours = milliseconds(case.ours)
    peers, failed = {}, {}
    for name, peer in case.peers.items():
        try:
            peers[name] = milliseconds(peer)
        except Exception as error:  # one peer that cannot run on this GPU should not hide the rest
            failed[name] = f"{type(error).__name__}: {str(error)[:200]}"
    row = {"ours": ours, "peers": peers, "failed_peers": failed, "share_of_roofline": roofline / ours}
    return row | ({"peer": min(peers.values()), "ratio": min(peers.values()) / ours} if peers else {})


def _print_row(name: str, row: dict[str, Any]) -> None:
    print(f"{name}: {row}", file=sys.stderr)


def measure(
    cases: Cases, milliseconds: Callable[[Run], float], report: Callable[[str, dict[str, Any]], None] = _print_row
) -> dict[str, Any]:
    """The headline figures are geometric means, against each kernel's fastest peer. Each row is reported at once."""
    edge = 2 * cases.shapes.tokens
    square, large = (torch.randn(n * edge, edge, device=cases.device, dtype=cases.shapes.dtype) for n in (1, 4))
    flops_per_ms = 2 * edge**3 / milliseconds(lambda: square @ square)
    bytes_per_ms = 2 * large.nbytes / milliseconds(large.clone)
    rows = {}
    for case in cases:
        roofline = max(case.flops / flops_per_ms, case.moved / bytes_per_ms)
        rows[case.name] = _time_case(case, milliseconds, roofline)
        report(case.name, rows[case.name])
    compared = [row for row in rows.values() if "peer" in row]
    ours, peer = (geometric_mean(row[who] for row in compared) for who in ("ours", "peer"))
    return {
        "ours": ours,
        "peer": peer,
        "peer_name": "each kernel's fastest peer",
        "unit": "ms",
        "ratio": peer / ours,
        "kernels": rows,
    }


def run(shapes: Shapes, report: Callable[[str, dict[str, Any]], None] = _print_row) -> dict[str, Any]:
    from triton.testing import do_bench

    result = measure(Cases(shapes, "cuda"), partial(do_bench, return_mode="median"), report)
    return result | {"device": torch.cuda.get_device_name()}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("error: The kernel benchmark needs a CUDA GPU, and this machine has none.", file=sys.stderr)
        sys.exit(2)
    print(json.dumps(run(Shapes())))
