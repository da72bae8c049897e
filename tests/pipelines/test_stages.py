"""Recipes of only some stages, on the user's own models, and branches. Most jobs run in this process, without Ray."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from typer.testing import CliRunner

import k3rl
import k3rl_pipelines
from chat_model import save_chat_model
from k3rl import InputError
from k3rl.chat import Conversation, Message, render
from k3rl.model import lora
from k3rl.train import scoring
from k3rl.types import Segment
from k3rl_pipelines import load_recipe, recipe_schema
from k3rl_pipelines.cli.main import app
from k3rl_pipelines.config.files import BUILT_IN
from k3rl_pipelines.plan import format_plan, make_plan
from k3rl_pipelines.report.report import build_report, write_report
from k3rl_pipelines.runs.directory import RunDirectory
from k3rl_pipelines.runs.manifest import model_labels
from k3rl_pipelines.stages.pipeline import Pipeline
from k3rl_pipelines.stages.teachers import open_reference, open_teachers
from k3rl_pipelines.stages.worker import Worker
from k3rl_pipelines.watch.status import scores_table
from k3rl_teachers.vocabulary import check_vocabulary, tokens_of
from running import all_jobs, run_jobs
from support import assert_close

ENVIRONMENT = """
import random
from k3rl import Environment, Task

class Toss(Environment):
    passing = 0.5

    def generate(self, rng):
        return Task(str(rng.randrange(1000)))

    async def score(self, state, reply):
        return random.Random(reply.content).random()
"""
QUICK = ["deterministic=true", "rollout.max_tokens=12", "eval.tasks=2", "rl.steps=2", "rl.problems=2", "rl.samples=3"]
QUICK += ["distill.steps=2", "distill.problems=4", "model.lora.rank=2", "rl.optimizer.lr=0.01"]


def chat(question, answer):
    return json.dumps({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})


def init(*arguments):
    CliRunner().invoke(app, ["init", *map(str, arguments)], catch_exceptions=False)


def go(file, out, *settings):
    """Returns the run and the jobs that ran."""
    run, ran = run_jobs(load_recipe(file, settings), out)
    return run, list(ran)


def logits(path):
    return k3rl.load_model(path)(torch.arange(9)[None]).logits


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The user's files, and `tuned`: their model after SFT alone, which has taught it to end its turns."""
    home = tmp_path_factory.mktemp("home")
    save_chat_model(home / "model")
    save_chat_model(home / "larger", seed=1, hidden=32)
    save_chat_model(home / "foreign", swapped=True)
    lora.add_adapter(model := k3rl.load_model(home / "model"), 3, 6, 0)
    for weight in filter(lambda w: w.requires_grad, model.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    lora.save_adapter(model, home / "adapter", "../model")
    (home / "toss.py").write_text(ENVIRONMENT)
    rows = [chat(str(n), "abc"[n % 3]) for n in range(9)]
    (home / "chats.jsonl").write_text("\n".join([*rows, chat("long", "x" * 200), chat("empty", "")]))
    (home / "unseen.jsonl").write_text("\n".join([chat("10", "a"), chat("11", "zzzzzz")]))
    (home / "sums.csv").write_text("question,answer\n1+1,2\n")
    (home / "other sums.csv").write_text("question,answer\n1+2,3\n")
    init(
        home / "sft.yaml",
        "--model",
        home / "model",
        "--data",
        home / "chats.jsonl",
        "--eval-data",
        home / "unseen.jsonl",
    )
    go(home / "sft.yaml", home / "tuned", *SFT)
    return home


SFT = ["model.lora=null", "sft.steps=30", "sft.batch_tokens=150", "sft.optimizer.lr=0.05", "rollout.max_context=99"]
SFT += ["sft.eval.every=2", "checkpoint.every=10", "deterministic=true"]


def test_sft_alone_needs_no_environment_and_accounts_for_every_row(home):
    run, recipe = RunDirectory(home / "tuned"), load_recipe(home / "sft.yaml", SFT)
    assert [job.name for job in all_jobs(recipe)] == ["sft", "export"]
    assert run.result("sft").items() >= {"conversations": 9, "too_long": 1, "nothing_to_train": 1}.items()
    assert [path.name for path in write_report(Pipeline(recipe), run)] == ["report.json", "curves.png"]
    report = json.loads((run.path / "report.json").read_text())
    assert report["models"].items() >= {"sft": "sft/model", "student": None, "experts": {}}.items()
    assert report["eval"] == {"sft": {}, "experts": {}, "student": {}} and report["rollouts"]["finished"] == 0

    model, losses = k3rl.load_model(run.path / "export"), []
    for question, answer in ("10", "a"), ("11", "zzzzzz"):
        turns = Conversation([Message("user", question), Message("assistant", answer)])
        segment = render(k3rl.load_chat(run.path / "export"), turns)
        tokens = torch.tensor(segment.tokens)
        each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        losses.append(each[torch.tensor(segment.loss_mask[1:])])
    assert report["held_out"]["sft"] == {"step": 30, "loss": pytest.approx(torch.cat(losses).mean().item(), rel=1e-4)}


def test_a_new_model_learns_its_tokens_from_the_users_conversations(home, tmp_path):
    recipe = {"extends": "tiny", "stages": ["sft"], "domains": {}, "sft": {"steps": 1, "batch_tokens": 9}}
    for name in "chats", "unseen":
        assert go(recipe, tmp_path / name, f"sft.data={home / name}.jsonl")[1] == ["synth", "sft", "export"]
    student = tokens_of(tmp_path / "unseen/export")
    assert "zzzzzz" in student.values()
    check_vocabulary(tmp_path / "unseen/sft/model", student)
    with pytest.raises(InputError, match="another vocabulary"):
        check_vocabulary(tmp_path / "chats/export", student)


def test_sft_with_no_row_that_fits_is_refused_with_the_line(home, tmp_path):
    with pytest.raises(InputError, match=r"longer than the context, such as .*chats.jsonl, line 1\."):
        go(home / "sft.yaml", tmp_path, "rollout.max_context=9")


def test_a_branch_with_the_same_settings_ends_as_its_source_and_a_changed_one_does_not(home, tmp_path):
    source = RunDirectory(home / "tuned")
    before = {path: path.read_bytes() for path in source.path.rglob("*") if path.is_file()}
    same, _ = go(home / "sft.yaml", tmp_path / "same", *SFT, f"branch={source.path}/sft@20")
    assert torch.equal(logits(same.model("sft")), logits(source.model("sft")))
    changed = [*SFT, f"branch={source.path}/sft@20", "sft.optimizer.lr=0.001", "sft.steps=22"]
    other, _ = go(home / "sft.yaml", tmp_path / "other", *changed)
    rows = list(other.metrics("sft"))
    assert rows[:20] == list(source.metrics("sft"))[:20] and len(rows) == 22 and rows[-1]["lr"] < 0.001
    record = json.loads((other.path / "branch.json").read_text())
    assert (record["step"], record["changed"]) == (20, {"sft.optimizer.lr": [0.05, 0.001], "sft.steps": [30, 22]})
    assert go(home / "sft.yaml", other.path, *changed)[1] == []
    assert before == {path: path.read_bytes() for path in source.path.rglob("*") if path.is_file()}


def test_the_best_checkpoint_becomes_the_model(home, tmp_path):
    run, _ = go(home / "sft.yaml", tmp_path / "best", *SFT, "sft.eval.keep_best=true")
    best = min((row for row in run.metrics("sft") if "eval/loss" in row), key=lambda row: row["eval/loss"])
    assert best["step"] < 30 and run.result("sft")["held_out"] == {"step": best["step"], "loss": best["eval/loss"]}
    there, _ = go(
        home / "sft.yaml", tmp_path / "there", *SFT, f"branch={run.path}/sft@best", f"sft.steps={best['step']}"
    )
    assert torch.equal(logits(run.path / "export"), logits(there.path / "export"))
    assert not torch.equal(logits(run.path / "export"), logits(home / "tuned/export"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("branch=tuned/sft@7", "only after 10, 20, 30"),
        ("branch=tuned/sft@best", "no best checkpoint"),
        ("branch=tuned/export", "has no checkpoint"),
        ("branch=model", "no job of a k3rl run"),
        ("branch=tuned/sft/checkpoints/00000099", "missing or damaged"),
        ("branch=tuned/sft sft.steps=5", "must be at least"),
        ("branch=tuned/sft model.lora.rank=2", "model.lora.* cannot change"),
        ("branch=tuned/sft sft.optimizer.name=adamw", "name cannot change"),
    ],
)
def test_a_branch_that_cannot_work_is_refused_before_anything_is_written(home, settings, message, monkeypatch):
    monkeypatch.chdir(home)
    with pytest.raises(InputError, match=message):
        go("sft.yaml", "refused", *SFT, *settings.split())
    assert not (home / "refused").exists()


def test_rl_alone_without_budgets_from_the_users_model(home, tmp_path):
    init(file := tmp_path / "rl.yaml", "--stage", "rl", "--model", home / "tuned/export", "--env", home / "toss.py")
    controls = ["rl.kl=0.1", "rl.refill=1", "rl.epochs=2", "rl.objective.name=grpo", "rl.eval={every: 1, tasks: 2}"]
    run, ran = go(file, tmp_path / "run", *QUICK, *controls)
    assert ran == ["eval/sft/general", "rl/general/max", "eval/experts/general", "export"]
    first, last = run.metrics("rl/general/max")
    assert first["kl"] < last["kl"] and last["updated"] == 2 and "eval/success" in first and "over_budget" not in last
    moved = shutil.move(run.path, tmp_path / "elsewhere") / "rl/general/max/model"
    assert_close(logits(tmp_path / "elsewhere/export"), logits(moved))
    assert not torch.equal(logits(moved), logits(home / "tuned/export"))


def test_some_efforts_are_chained_and_a_branch_keeps_only_what_its_changes_leave_alone(home, tmp_path):
    toss, model = home / "toss.py", home / "tuned/export"
    init(file := tmp_path / "rl.yaml", "--stage", "rl", "--model", model, "--env", f"a={toss}", "--env", f"b={toss}")
    settings = [*QUICK, "efforts=low,max", "budgets={problems: 2, samples: 2}", "rl.steps=1", "eval.tasks=1"]
    run, _ = go(file, tmp_path / "run", *settings)
    recipe = load_recipe(file, settings)
    report, cells = build_report(Pipeline(recipe), run), ["a/max", "a/low", "b/max", "b/low"]
    assert list(report["eval"]["sft"]) == list(report["eval"]["experts"]) == cells and report["models"]["sft"] is None
    table = scores_table(report["eval"], model_labels(run.path))
    assert [str(column.header) for column in table.columns] == ["", "Start", "Expert"]
    assert_close(logits(run.path / "export/b/low"), logits(run.model("rl/b/low")))
    assert "rl       4 job(s)" in format_plan(make_plan(recipe, run, Pipeline(recipe).choose()))

    branch = [*settings, f"branch={run.path}/rl/a/low"]
    _, ran = go(file, tmp_path / "branch", *branch, "rl.steps=2")
    assert ran == ["rl/b/max", "rl/a/low", "rl/b/low", "eval/experts/a", "eval/experts/b", "export"]
    with pytest.raises(InputError, match=r"budgets\.samples cannot change"):
        go(file, tmp_path / "refused", *branch, "budgets.samples=3")


def test_distillation_alone_from_the_users_teachers(home, tmp_path):
    teachers = {"a/max": home / "larger", "a/low": home / "adapter", "b": home / "model"}
    flags = [word for name, path in teachers.items() for word in ("--teacher", f"{name}={path}")]
    flags += ["--env", f"a={home / 'toss.py'}", "--env", f"b={home / 'toss.py'}"]
    init(file := tmp_path / "distill.yaml", "--model", home / "adapter", *flags)
    run, ran = go(file, tmp_path / "run", *QUICK, "rollout.max_tokens=3")
    report = build_report(Pipeline(recipe := run.recipe()), run)
    assert ran[:3] == ["eval/sft/a", "eval/sft/b", "distill"]
    assert list(report["stages"]) == ["distill", "eval", "export"]
    assert all(list(cells) == ["a/max", "a/low", "b/max", "b/low"] for cells in report["eval"].values())
    assert report["models"]["experts"]["b/low"] == str(home / "model")
    assert_close(logits(run.path / "export"), logits(home / "adapter"), 0.05)  # which went on training
    assert not torch.equal(logits(run.path / "export"), logits(home / "adapter"))

    worker, segments = Worker(recipe), [Segment(list(range(9)), [False] + [True] * 8)]
    with open_teachers(worker, teachers, worker.open_to_train(home / "model", adapter=True)) as pool:
        scores = pool.score(dict.fromkeys(teachers, segments), 1.0, 99)
    for name, path in teachers.items():
        expected = scoring.score(k3rl.load_model(path), segments, 1.0, 99)[0]
        assert_close(scores[name][0], expected)
        policy = worker.open_to_train(home / "adapter", adapter=True)
        assert_close(open_reference(worker, worker.recipe.rl, path, policy).score(segments)[0], expected)
        assert_close(policy(torch.arange(9)[None]).logits, logits(home / "adapter"))
    with pytest.raises(
        InputError, match=r"(?s)distill.teachers.b: content.*distill, eval/experts, eval/student, export"
    ):
        go(file, run.path, *QUICK, "rollout.max_tokens=3", f"distill.teachers.b={home / 'larger'}")


@pytest.mark.parametrize("settings", ["distill.teachers.agent={}", "rl.kl=1 rl.reference={}"])
def test_a_model_with_other_tokens_is_refused_although_it_has_as_many(home, tmp_path, settings):
    recipe = load_recipe("smoke", [f"model.path={home / 'model'}", *settings.format(home / "foreign").split()])
    with pytest.raises(InputError, match=r"""foreign has another vocabulary.*2 tokens differ.*token 0 is '"' in it"""):
        k3rl_pipelines.train(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("stages=[]", "stages: must list one or more stages"),
        ("efforts=medium", "efforts: must list one or more of max, high, low"),
        ("stages=rl", "tiny: A new model needs SFT"),
        ("synth.tasks=0", "SFT has no data"),
        ("stages=sft,distill", "Give distill.teachers.agent"),
        ("budgets=null", r"Set efforts=\[max\]"),
        ("model.path=m distill.teachers.agnet=t", r"Did you mean 'agent'\?$"),
        ("model.path=m distill.teachers.agent/low=t efforts=max", "not among this recipe's domains and efforts"),
        ("model.path=m distill.teachers.agent=t stages=rl", "no use unless"),
        ("distill.mix.agnet=2", r"distill.mix: 'agnet'.*Did you mean 'agent'\?$"),
        ("distill.mix.agent=0", "distill.mix.agent"),
        ("rl.reference=m", "no kl"),
        ("rl.eval.keep_best=true", "keep_best needs every"),
        ("sft.eval.every=5", "every needs data"),
        ("distill.objective.scale=std", "applies only to RL"),
        ("distill.kl=1", "no key 'distill.kl'"),
    ],
)
def test_stages_without_their_inputs_are_refused_with_the_fix(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe("tiny", settings.split())


def test_a_domain_with_teachers_gets_no_rl_and_a_missing_stage_cannot_be_chosen():
    recipe = load_recipe({"extends": "tiny", "model": {"path": "m"}, "distill": {"teachers": {"agent/low": "t"}}})
    assert {job.arguments[0] for job in all_jobs(recipe) if job.stage == "rl"} == {"coding", "general"}
    assert [cell for cell in recipe.cells if cell[0] == "agent"] == [("agent", "low")]
    with pytest.raises(InputError, match="It has synth, sft, eval, export"):
        Pipeline(load_recipe("tiny", ["stages=sft"])).choose(only="rl")


def test_the_schema_describes_every_key_and_takes_what_the_loader_takes(home, tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    sections = {"Recipe": schema, **schema["$defs"]}
    keys = ((f"{name}.{key}", field) for name, s in sections.items() for key, field in s["properties"].items())
    assert not [key for key, field in keys if "description" not in field], "give each a docstring"

    init(file := tmp_path / "new/all.yaml", "--data", home / "sums.csv", "--eval-data", home / "other sums.csv")
    pointer = file.read_text().splitlines()[0].removeprefix("# yaml-language-server: $schema=")
    assert json.loads((file.parent / pointer).read_text()) == schema == recipe_schema()
    assert load_recipe(file).data.eval == home / "other sums.csv" and len(all_jobs(load_recipe(file))) == 11
    validator = jsonschema.Draft202012Validator(schema)
    validator.check_schema(schema)
    for path in file, home / "sft.yaml", *BUILT_IN.values():
        validator.validate(yaml.safe_load(path.read_text()))
    for wrong in {"rl": {"stepz": 1}}, {"rl": {"steps": -1}}, {"dpo": {"steps": 1}}, {"model": {"k3": {"hiden": 8}}}:
        assert not validator.is_valid(wrong)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sft.yaml", "exists, and is left as it is"),
        ("new.yaml --data sums.csv", "--eval-data"),
        ("new.yaml --data chats.jsonl --stage rl", "only SFT reads"),
        ("new.yaml --stage distill", "each domain needs a teacher"),
        ("new.yaml --env tiny/genral", "Did you mean 'tiny/general'"),
        ("new.yaml --env toss.py --env math", "a domain of its own"),
        ("new.yaml --model model --teacher foreign", "another vocabulary"),
    ],
)
def test_init_writes_nothing_that_would_not_run_and_never_overwrites(home, arguments, message, monkeypatch):
    monkeypatch.chdir(home)
    before = Path("sft.yaml").read_text()
    with pytest.raises(InputError, match=message):
        init(*arguments.split())
    assert Path("sft.yaml").read_text() == before and not Path("new.yaml").exists()


@pytest.mark.slow
def test_every_control_on_a_sharded_team_from_python(home, tmp_path):
    held_out, toss = {"every": 1, "keep_best": True}, {"env": home / "toss.py"}
    recipe = {
        "efforts": ["max"],
        "model": {"path": home / "tuned/export", "lora": {"rank": 2}},
        "domains": {"own": toss, "taught": toss},
        "synth": {"tasks": 0},
        "sft": {"steps": 2, "data": home / "chats.jsonl", "eval": held_out | {"data": home / "unseen.jsonl"}},
        "budgets": None,
        "rl": {"steps": 2, "problems": 3, "samples": 2, "refill": 1, "kl": 0.1, "minibatches": 2, "epochs": 2},
        "distill": {"steps": 2, "problems": 2, "teachers": {"taught": home / "larger"}},
        "rollout": {"max_tokens": 8},
        "eval": {"tasks": 2},
        "placement": {"workers": 2, "expert_workers": 2, "threads": 1},
        "parallel": {"shard": True},
    }
    recipe["rl"] |= {"optimizer": {"lr": 0.01}, "eval": held_out | {"tasks": 3}}
    recipe["distill"] |= {"eval": held_out | {"tasks": 1}}
    report = k3rl_pipelines.train(recipe, tmp_path / "run")
    assert list(report["held_out"]) == ["sft", "rl/own/max", "distill"]
    assert all(list(cells) == ["own/max", "taught/max"] for cells in report["eval"].values())
    rows = list(RunDirectory(tmp_path / "run").metrics("rl/own/max"))
    assert rows[-1]["kl"] > 0 and all(row["updated"] > 1 for row in rows)

    step = report["held_out"]["distill"]["step"]
    recipe["distill"] |= {"steps": step}
    alone = {"branch": tmp_path / "run/distill@best", "placement": {"workers": 1}, "parallel": {}}
    k3rl_pipelines.train(recipe | alone, tmp_path / "branch", only="distill")
    assert_close(logits(tmp_path / "branch/distill/model"), logits(tmp_path / "run/export"))
