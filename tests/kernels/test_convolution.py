import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import k3rl_kernels as kernels
from k3rl_kernels import cpu
from k3rl_kernels.cpu import build
from support import assert_same_function

compiled = pytest.mark.skipif(not build.compiler_works(), reason="there is no C compiler with OpenMP")


@pytest.mark.parametrize(
    ("convolve", "channels"), [pytest.param(cpu.convolve, 176, marks=compiled), (kernels.convolve, 7)]
)
@given(width=st.sampled_from([1, 4]), windows=st.sampled_from([1, 5, 600]), threads=st.integers(1, 3))
def test_it_has_the_values_and_gradients_of_conv1d(convolve, channels, width, windows, threads):
    torch.set_num_threads(threads)
    firsts = torch.randint(windows, (windows,))  # in any order, and some of them twice

    def by_torch(x, taps):
        return F.conv1d(x.T.double(), taps.T[:, None].double(), groups=channels).T[firsts].float()

    inputs = [torch.randn(windows + width - 1, channels), torch.randn(channels, width).T]
    assert_same_function(lambda x, taps: convolve(x, taps, firsts), by_torch, inputs, 1e-5)


@compiled
@pytest.mark.skipif(not build.has_instructions("AVX2"), reason="PyTorch may not fuse multiply-adds here")
def test_a_whole_sequence_is_rounded_as_a_decoding_step_is():
    x, taps = torch.randn(23, 288), torch.randn(4, 288)
    steps = kernels.sum_taps([x[i : i + 20] for i in range(4)], taps)
    assert torch.equal(cpu.convolve(x, taps, torch.arange(20)), steps)


@compiled
@pytest.mark.parametrize("first", [-1, 7])
def test_a_window_outside_the_input_is_refused(first):
    with pytest.raises(ValueError, match="within x"):
        cpu.convolve(torch.ones(10, 128), torch.ones(4, 128), torch.tensor([0, first]))
