import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("conformance")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported
settings.register_profile("quick", deadline=None, derandomize=True, max_examples=40, database=None)
settings.load_profile("quick")

#: Files start in this order, and the rest after them, so that no worker is left alone with a long one at the end.
LONGEST = ("test_end_to_end", "vllm", "test_gpu_builds", "test_qemu", "parallel", "pipelines", "test_families", "k3rl/")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports millions of objects that last, so the garbage collector is kept off them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks on exit


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: [part not in item.nodeid.partition("::")[0] for part in LONGEST])
    if os.getenv("K3RL_TEST_ALL") != "1":
        for item in items:
            slow = item.get_closest_marker("slow")
            if slow and not any(part in item.name for part in slow.kwargs.get("but", ())):
                item.add_marker(pytest.mark.skip(reason="slow: set K3RL_TEST_ALL=1"))


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.manual_seed(0)
    torch.set_flush_denormal(False)  # a command run in this process turns it on, but Triton's interpreter needs them
    torch.set_num_threads(1)  # that is for this thread alone: any other that the command started goes on flushing


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the shared test data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def smollm():
    from k3rl.errors import InputError
    from k3rl.model.locate import locate

    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except InputError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    from installing import install

    return install(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(params=["torch", "triton"])
def device(request, monkeypatch):
    """Runs a test with each set of kernels: on a GPU if there is one, else Triton's in its interpreter."""
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("K3RL_KERNELS", request.param)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as chosen:
        yield chosen


@pytest.fixture(scope="session")
def microvms():
    """Skips without the host's programs. With them, the image is built once and cached."""
    if missing := [name for name in ("qemu-system-x86_64", "mmdebstrap", "sqfstar") if not shutil.which(name)]:
        pytest.skip(f"microVMs need {', '.join(missing)}")
