"""Engines in Ray actors, used by a team of two."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, distribute_tensor

from generating import as_segment, count_tokens_read, gap, generate, vllm_python
from k3rl import InputError, load_model
from k3rl.engine import BuiltinEngine, Request
from k3rl.engine.vllm import launch
from k3rl.model import lora
from k3rl.model.experts import Experts
from k3rl.team import SOLO, Team
from k3rl_kernels import int16_products
from k3rl_pipelines.config.recipe import Recipe
from k3rl_pipelines.nodes import local_ray
from k3rl_pipelines.stages.engine_actors import _borrowed_gpus, _Place
from k3rl_pipelines.stages.engines import Engines, resources
from support import small_model


def recipe(device="cpu", path="unused", **engine):
    engine = {"cache_gib": 0.01} | engine
    domains = {"general": {"env": "tiny/general"}}
    return Recipe(model={"path": path}, domains=domains, engine=engine, placement={"device": device})


def test_a_whole_model_that_takes_turns_with_its_engine_is_not_copied():
    assert type(Engines(recipe()).open(small_model(), SOLO)) is BuiltinEngine


@pytest.mark.parametrize("deterministic", [False, True])
def test_only_a_deterministic_run_goes_without_lookups(deterministic):
    settings = recipe(lookup_tokens=4).model_copy(update={"deterministic": deterministic})
    engine = Engines(settings).open(model := small_model(), SOLO)
    passes = count_tokens_read(model)
    for key in range(2):
        generate(engine, [Request(key, [1], 30, temperature=0)])
    assert (len(passes) == 60) == deterministic


def test_outside_ray_an_engine_of_its_own_runs_in_this_process():
    engines, requests = Engines(settings := recipe(separate=True)), [Request(0, range(9), 5)]
    for model in small_model(0), small_model(1):  # the second takes the first one's place
        (ours,) = generate(engines.open(model, SOLO), requests)
        assert ours.tokens == generate(BuiltinEngine(model, settings.engine), requests)[0].tokens
    engines.close()


@pytest.mark.parametrize(
    ("device", "kind", "settings", "expected"),
    [
        ("cuda", "llama", {}, "vllm"),
        ("cuda", "llama", {"backend": "builtin"}, "builtin"),
        ("cuda", "llama", {"shares": {"general": 0.5}}, "builtin"),
        ("cuda", "kimi_k3", {}, "builtin"),
        ("cpu", "llama", {}, "builtin"),
    ],
)
def test_vllm_is_the_default_on_gpus_where_it_is_installed(tmp_path, monkeypatch, device, kind, settings, expected):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    given = recipe(device, path=str(tmp_path), **settings)
    monkeypatch.setattr(launch, "_installed_version", lambda _: "")
    assert given.resolved().engine.backend == "builtin"
    monkeypatch.setattr(launch, "_installed_version", lambda _: "0.32.1")
    assert given.resolved().engine.backend == expected


def test_only_separate_engines_ask_for_devices():
    assert resources(recipe("cuda", backend="vllm")) == []
    separate = recipe("cuda", backend="vllm", separate=True, replicas=2, vllm={"tensor_parallel": 4})
    assert resources(separate) == [{"CPU": 0, "GPU": 4}] * 2
    spanning = recipe("cuda", backend="vllm", separate=True, vllm={"tensor_parallel": 16, "nodes": 2})
    assert resources(spanning) == [{"CPU": 0, "GPU": 8}] * 2


@pytest.mark.parametrize(("backend", "inputs"), [("builtin", "bf16"), ("vllm", "mxfp8"), ("vllm", "bf16")])
def test_the_trainers_experts_take_the_inputs_of_the_engines(backend, inputs):
    (model := small_model()).set_qat(True)
    Engines(recipe(backend=backend, vllm={"expert_inputs": inputs})).match_precision(model)
    for experts in model.parts(Experts):
        assert experts.down.quantized and experts.mxfp8 == ((backend, inputs) != ("vllm", "bf16"))


def test_a_co_located_engine_takes_the_gpus_of_neighbouring_workers():
    ranks = [_Place("a", "0"), _Place("a", "1"), _Place("b", "4"), _Place("b", "5")]
    assert [_borrowed_gpus(ranks, rank, 2, 1) for rank in range(4)] == [[("a", "0,1")], [], [("b", "4,5")], []]
    assert [_borrowed_gpus(ranks, rank, 2, 2) for rank in range(4)] == [[("a", "0,1"), ("b", "4,5")], [], [], []]
    for gpus, nodes in (3, 1), (4, 1), (2, 3):
        with pytest.raises(InputError, match="tensor_parallel"):
            _borrowed_gpus(ranks, 0, gpus, nodes)


def sample_around_an_update(rank, meeting, settings):
    """One rank's job. After the update, rank 0 kills an engine's process."""
    import ray

    dist.init_process_group("gloo", meeting, world_size=2, rank=rank)
    model, engines, team = small_model(), Engines(settings), Team(rank, 2)
    if not settings.engine.separate:  # sharded, as far as an engine can tell
        mark = distribute_tensor(torch.zeros(1), init_device_mesh("cpu", (2,)), [Replicate()])
        model.mark, stored = torch.nn.Parameter(mark), model.stored_tensors
        model.stored_tensors = lambda: (pair for pair in stored() if not pair[0].endswith("mark"))
    engine, results = engines.open(model, team), []
    requests = [Request(n, range(rank, n + 9), 5, seed=n) for n in range(6)]
    for version in range(2):
        ours, own = generate(engine, requests), generate(BuiltinEngine(model, settings.engine), requests)
        results.append(([c.tokens for c in ours], [c.tokens for c in own], {v for c in ours for v in c.versions}))
        engine.sleep()
        with torch.no_grad():
            model.head.neg_()
        engine.weights_changed(version + 1)
        team.gather([])
        if team.is_rank_zero and not version:
            ray.kill(engines._actors._own[-1], no_restart=False)
        team.gather([])
    engines.close()
    is_kept = engines.open(model, team) is engine
    team.barrier()
    engines.stop()
    return type(engine).__name__, is_kept, results


@pytest.mark.slow
@pytest.mark.parametrize("separate", [True, False])
def test_a_team_shares_its_engines_and_outlives_one(separate, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    with local_ray(2) as ray:
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the workers cannot import a test
        settings = recipe(separate=separate)
        if separate:  # as on a cluster, where the weights go through Ray
            settings = settings.model_copy(update={"ray": settings.ray.model_copy(update={"address": "auto"})})
        job, arguments = ray.remote(sample_around_an_update), (f"file://{tmp_path}/meeting", settings)
        ranks = ray.get([job.remote(rank, *arguments) for rank in range(2)])
    for kind, is_kept, (first, second) in ranks:
        assert is_kept != separate  # a co-located engine sleeps until the next job
        assert kind == "EnginePool" and first[0] == first[1] != second[0] == second[1]
        assert (first[2], second[2]) == ({0}, {1})


@pytest.mark.slow
def test_an_engine_in_its_own_process_multiplies_as_each_job_does(tmp_path):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=256, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model, requests = load_model(tmp_path), [Request(0, range(9), 20, temperature=0)]
    engines, own = Engines(settings := recipe(separate=True)), []
    with local_ray(1):
        for is_allowed in True, False:  # training, and then the evaluation
            with int16_products(is_allowed):
                (remote,) = generate(engines.open(model, SOLO), requests)
                own += generate(BuiltinEngine(model, settings.engine), requests)
            assert remote.logprobs == pytest.approx(own[-1].logprobs, abs=1e-5)
        engines.stop()
    if own[0].logprobs == own[1].logprobs:
        pytest.skip("this processor has no fast 16-bit products")
    assert own[0].logprobs != pytest.approx(own[1].logprobs, abs=1e-4)


@pytest.mark.slow
def test_a_vllm_engine_that_spans_nodes_takes_updates_and_is_replaced_when_one_node_loses_it(tmp_path):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.1, max_position_embeddings=128, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    model, requests = load_model(tmp_path / "llama"), [Request(n, range(40), 5, seed=n) for n in range(2)]
    lora.add_adapter(model, rank=4, alpha=8, seed=0)
    with torch.no_grad():
        model.head.mul_(1.5)  # so that the base is sent too
    vllm = {"python": vllm_python(), "tensor_parallel": 2, "nodes": 2}
    settings = recipe(backend="vllm", separate=True, cache_gib=0.125, vllm=vllm)
    settings = settings.model_copy(update={"ray": settings.ray.model_copy(update={"address": "auto"})})

    def sampled():
        return list(map(as_segment, requests, generate(engine, requests)))

    def processes_of_follower():
        """vLLM's own, and then its workers."""
        follower = engines._actors._own[1]  # after the index of buckets
        actor = psutil.Process(ray.get(follower.__ray_call__.remote(lambda _: os.getpid())))
        (own,) = [child for child in actor.children() if "k3rl_engine" in str(child.cmdline())]
        return [own, *own.children(recursive=True)]

    with local_ray(2) as ray:
        engines = Engines(settings)
        engines.log_folder = tmp_path / "logs"
        try:
            engine = engines.open(model, SOLO)
            assert gap(model, first := sampled()) < 1e-3
            with torch.no_grad():
                for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                    weight.normal_(0, 0.05)
            engine.weights_changed(1)
            assert gap(model, sampled()) < 1e-3 < 0.05 < gap(model, first)

            os.killpg(processes_of_follower()[0].pid, signal.SIGKILL)
            assert gap(model, sampled()) < 1e-3
            assert len(list(engines.log_folder.glob("vllm-*.log"))) == 4
            processes = processes_of_follower()
        finally:
            engines.stop()
        _, alive = psutil.wait_procs(processes, timeout=20)
        assert len(processes) > 1 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
