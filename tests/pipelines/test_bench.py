"""Each benchmark runs, at a size whose figures mean nothing, and the harness picks its peer fairly."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from functools import partial

import pytest

from generating import generate
from k3rl import load_model
from k3rl.chat import Conversation, Message, load_chat
from k3rl.engine import BuiltinEngine, EngineConfig, Request
from k3rl.errors import RunError
from k3rl_pipelines.bench import harness, llama_cpp_peer
from k3rl_pipelines.cli.bench import OTHER_WORKLOADS, Benchmark, _lines, bench


@pytest.mark.parametrize("name", [name for name in Benchmark if name != "kernels"])  # tests/kernels runs that one
def test_a_benchmark_runs_with_all_its_peers(name, capsys):
    bench(name, tiny=True, as_json=True)
    result = json.loads(capsys.readouterr().out)
    for workload in result, *(result[key] for key in OTHER_WORKLOADS if key in result):
        is_time = workload["unit"].startswith("seconds")
        ahead = workload["peer"] / workload["ours"] if is_time else workload["ours"] / workload["peer"]
        assert workload["ratio"] == pytest.approx(ahead) and not workload.get("failed_peers")
    assert result["peer_name"] in _lines(result)[0]
    if name == "sft":  # the same work, up to the token after each reply's end
        losses = [rounds[0]["loss"] for rounds in result["details"]["rounds"].values()]
        assert max(losses) == pytest.approx(min(losses), rel=0.01)


def test_sides_take_turns_and_the_peer_is_the_fastest_median_that_runs(monkeypatch):
    monkeypatch.setattr(harness.Bench, "run", lambda _, side: side())
    seconds = {"k3rl": [2, 1, 9], "lucky once": [3, 8, 8], "steady": [4, 5, 6], "hopeless": [70], "broken": []}
    turns = []

    def side(name):
        turns.append(name)
        return {"seconds": seconds[name].pop(0)}

    ours, *peers = seconds
    result = harness.Bench().race(partial(side, ours), {name: partial(side, name) for name in peers}, "seconds", "s")
    assert (result["ours"], result["peer"], result["peer_name"], result["ratio"]) == (2, 5, "steady", 2.5)
    assert result["spread"] == {"ours": [1, 9], "peer": [4, 6]} and list(result["failed_peers"]) == ["broken"]
    assert turns[5:] == ["steady", "lucky once", "k3rl", "k3rl", "lucky once", "steady"]
    with pytest.raises(RunError, match="No peer could run"):
        harness.Bench().race(lambda: {"seconds": 1}, {"broken": partial(side, "broken")}, "seconds", "s")


def test_a_side_runs_in_another_environment_with_this_ones_packages(tmp_path):
    venv.create(tmp_path, symlinks=True)
    figures = harness.in_other_python(str(tmp_path / "bin/python"), sysconfig.get_paths)
    assert figures["data"] == str(tmp_path)
    assert figures["peak_gib"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch has another OpenMP")
def test_openmp_is_told_to_spin_only_briefly_before_torch_loads_it():
    variables = {name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    command = [sys.executable, "-c", "import k3rl_pipelines, torch"]
    done = subprocess.run(command, env=variables | {"OMP_DISPLAY_ENV": "verbose"}, capture_output=True, text=True)
    assert "GOMP_SPINCOUNT = '1000'" in done.stderr


@pytest.mark.skipif(not shutil.which(llama_cpp_peer.SERVER), reason="needs llama.cpp")
def test_llama_cpp_runs_the_same_model(smollm):
    prompt = load_chat(smollm).prompt(Conversation([Message("user", "Name the four seasons, in order.")]))
    (ours,) = generate(BuiltinEngine(load_model(smollm), EngineConfig()), [Request(0, prompt, 8, temperature=0)])
    with llama_cpp_peer.serving(smollm, 1) as complete:
        assert complete(prompt, {"n_predict": 8, "temperature": 0}) == ours.tokens
