import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import k3rl_kernels as kernels
from k3rl_kernels.cpu import build, int16

pytestmark = pytest.mark.skipif(
    not (
        build.has_instructions("AVX512VNNI" if build.has_instructions("AVX512F") else "AVX2") and build.compiler_works()
    ),
    reason="needs a C compiler, and AVX2 or AVX-512 VNNI",
)


def error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def product(a, b):
    return int16.multiply(int16.pack(a), int16.pack(b))


LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "a slice": lambda x: torch.cat([x, torch.full_like(x, torch.nan)], 1)[:, : x.shape[1]],
    "spaced": lambda x: torch.stack([x, x], -1)[..., 0],
}


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.sampled_from([1, 15, 16, 33, 255, 256, 257, 576, 1100]),
    st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    st.integers(1, 3),
)
def test_each_number_is_within_its_bound_for_any_shape_layout_and_scale(rows, columns, depth, layouts, threads):
    torch.set_num_threads(threads)
    a, b = (torch.randn(n, depth) * 10.0 ** torch.randint(-9, 9, (n, 1)) for n in (rows, columns))
    found = product(LAYOUTS[layouts[0]](a), LAYOUTS[layouts[1]](b))
    lengths = a.double().norm(dim=1)[:, None] * b.double().norm(dim=1)
    assert ((found - a.double() @ b.double().T).abs() / lengths).max() < 1e-4


def test_it_is_finer_than_tf32():
    a, b = torch.randn(2, 200, 1024)
    as_tf32 = [((x.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32) for x in (a, b)]
    assert error(product(a, b), a @ b.T) < error(as_tf32[0] @ as_tf32[1].T, a @ b.T)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_the_largest_sums_do_not_overflow_and_what_is_not_finite_stays_so(layout):
    x = torch.stack(
        [torch.ones(512), -torch.ones(512), -torch.eye(512)[7], torch.zeros(512), torch.full((512,), 1e-30)]
    )
    torch.testing.assert_close(product(LAYOUTS[layout](x), x), x @ x.T, rtol=1e-3, atol=1e-20)
    x[0, 300], x[1, 5] = torch.nan, torch.inf
    assert product(LAYOUTS[layout](x), torch.ones(3, 512)).isfinite().any(1).tolist() == [False] * 2 + [True] * 3


def test_a_row_is_the_same_in_any_batch():
    a, b = torch.randn(37, 600), torch.randn(50, 600)
    assert torch.equal(torch.cat([product(part, b) for part in a.split([1, 2, 5, 29])]), product(a, b))


@pytest.mark.parametrize("trained", [(True, True, True), (True, False, False), (False, False, True)])
def test_outputs_and_gradients_are_those_of_fp64(trained):
    def run(dtype):
        torch.manual_seed(0)
        shapes = (300, 320), (400, 320), (257, 320)
        x, *weights = inputs = [torch.randn(shape).to(dtype).requires_grad_(on) for shape, on in zip(shapes, trained)]
        outputs = kernels.linears(x, weights)
        sum(out.square().sum() for out in outputs).backward()
        return [*outputs, *(tensor.grad for tensor in inputs if tensor.requires_grad)]

    with kernels.int16_products():
        assert all(1e-5 < error(*pair) < 5e-4 for pair in zip(run(torch.float32), run(torch.float64), strict=True))
    assert all(error(*pair) < 1e-6 for pair in zip(run(torch.float32), run(torch.float64)))


@pytest.mark.parametrize("frozen", [(), ("weights",), ("x", "weights"), ("x", "weights", "down"), ("up",)])
def test_with_adapters_on_some_weights_they_are_those_of_the_merged_weights_in_fp64(frozen):
    def merged_linears(x, weights, changes):
        merged = (w + c.scale * c.up @ c.down if c else w for w, c in zip(weights, changes))
        return [x @ weight.T for weight in merged]

    def run(linears, dtype):
        torch.manual_seed(0)
        inputs = []

        def matrix(kind, *shape):
            inputs.append(torch.randn(shape).to(dtype).requires_grad_(kind not in frozen))
            return inputs[-1]

        x = matrix("x", 300, 320)
        weights = [matrix("weights", rows, 320) for rows in (400, 257, 256)]
        first = kernels.LowRank(matrix("down", 16, 320), matrix("up", 400, 16), 0.5)
        last = kernels.LowRank(matrix("down", 3, 320), matrix("up", 256, 3), 2.0)
        outputs = linears(x, weights, [first, None, last])
        sum(out.square().sum() for out in outputs).backward()
        with torch.no_grad():
            outputs = [*outputs, *linears(x, weights, [first, None, last])]
        return [*outputs, *(tensor.grad for tensor in inputs if tensor.requires_grad)]

    with kernels.int16_products():
        pairs = zip(run(kernels.adapted_linears, torch.float32), run(merged_linears, torch.float64), strict=True)
        assert all(1e-5 < error(*pair) < 5e-4 for pair in pairs)


@pytest.mark.parametrize("processor", ["haswell", "cascadelake", "alderlake"])
@pytest.mark.parametrize("source", ["int16_pack.c", "int16_multiply.c"])
def test_it_compiles_for_each_instruction_set(source, processor, tmp_path):
    command = ["cc", "-O1", "-fopenmp", f"-march={processor}", "-c", Path(int16.__file__).with_name(source)]
    subprocess.run([*command, "-o", tmp_path / "built"], check=True)


@torch.no_grad()
def test_a_kept_weight_holds_its_own_adapter_however_small_that_is():
    x, weight, down = torch.randn(40, 256), torch.nn.Parameter(torch.randn(256, 256)), torch.randn(4, 256)
    changes = [None, *(kernels.LowRank(down, torch.randn(256, 4), scale) for scale in (0.5, 3e-5))]
    with kernels.int16_products(), kernels.keeping_weights(kept := {}):
        plain, large, small = (kernels.adapted_linears(x, [weight], [change])[0] for change in changes)
    assert len(kept) == 3
    assert error(large, x @ (weight + 0.5 * changes[1].up @ down).T) < 5e-4
    wanted = 3e-5 * x @ (changes[2].up @ down).T  # an eighth of the step between two packed weights
    assert ((small - plain) * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.15)
