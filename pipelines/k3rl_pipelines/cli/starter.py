"""`k3rl init`: a short recipe to start from."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Self

import yaml

from k3rl.chat import EFFORTS, Effort
from k3rl.data.layouts import examples, layouts_of
from k3rl.errors import InputError, suggest
from k3rl.user_files import source_file
from k3rl_pipelines.checks import preflight
from k3rl_pipelines.config.schema import recipe_schema
from k3rl_pipelines.recipes import load_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMA = "k3rl.schema.json"
TRAINING = ("sft", "rl", "distill")  # the stages for which it writes a section
_HEAD = """\
# yaml-language-server: $schema={schema}
# Run this with `k3rl run`. Paths are relative to this file, and `k3rl schema` describes every key.
stages: [{stages}]  # in their order"""
_MODEL = """\
model:
  path: {}  # a folder or a Hub name
  lora: {{rank: 16}}  # null trains every weight, and the `auto` learning rates follow"""
_TASKS = """\
efforts: [{}]  # any of max, high, low
rollout: {{max_tokens: 256}}  # generated in one episode
eval: {{tasks: 32}}  # held out, for each domain and effort"""
_SFT = """\
sft:
  epochs: {epochs}  # a few dozen demonstrations need about 8 to teach a new format; thousands need 1
  batch_tokens: {batch_tokens}
  optimizer: {{lr: auto, warmup: 0.04}}"""
_DEMONSTRATIONS = 64  # of each domain
_SFT_SAMPLES = 512  # that a small set of conversations is repeated to
_SYNTH = f"synth: {{tasks: {_DEMONSTRATIONS}}}  # solutions to verify for SFT, of each domain"
_BUDGETS = "budgets: {samples: 4}  # of each problem that RL will draw, to measure its budget of tokens"
_NO_BUDGETS = "budgets: null  # no budget of tokens, so only one effort"
_RL = """\
rl:
  steps: 20  # of each expert
  problems: 8  # in a step
  samples: 8  # of each problem
  optimizer: {lr: auto}
  objective: {name: k3}  # or grpo, dapo, cispo, gspo, reinforce, or your own FILE.py:NAME
  # eval: {every: 5, keep_best: true}"""
_DISTILL = """\
distill:
  steps: 20
  problems: 12  # in a step, sampled once each
  optimizer: {lr: auto}"""


def _scalar(text: str) -> str:
    with suppress(yaml.YAMLError):
        if yaml.safe_load(f"[{text}]") == [text]:
            return text
    return json.dumps(text, ensure_ascii=False)


def _sft_section(data: Path | None) -> str:
    """Few conversations need many small steps."""
    rows = sum(1 for _ in islice(examples(data, layouts_of(None)), _SFT_SAMPLES)) if data else _DEMONSTRATIONS
    epochs = min(8, math.ceil(_SFT_SAMPLES / rows))
    return _SFT.format(epochs=epochs, batch_tokens=512 if epochs > 1 else 2048)


@dataclass(frozen=True)
class _Request:
    """What the user has asked for, with the gaps filled in."""

    stages: list[str]
    model: str | Path
    data: Path | None
    eval_data: Path | None
    is_sft_data: bool  # otherwise `data` holds the questions of the math environment
    domains: Mapping[str, str]
    teachers: Mapping[str, str | Path]

    @classmethod
    def of(
        cls,
        stages: Sequence[str],
        model: str | Path,
        data: str | Path | None,
        eval_data: str | Path | None,
        domains: Mapping[str, str],
        teachers: Mapping[str, str | Path],
    ) -> Self:
        for stage in stages:
            if stage not in TRAINING:
                raise InputError(f"There is no training stage '{stage}'. {suggest(stage, TRAINING)}")
        if eval_data and not data:
            raise InputError("--eval-data is the held-out part of --data. Give both.")
        has_conversations = bool(data) and next(examples(Path(data or ""), layouts_of(None))).layout.kind == "chat"
        if not stages:
            stages = ["distill"] if teachers else ["sft"] if has_conversations and not domains else TRAINING
        stages = [stage for stage in TRAINING if stage in stages]
        is_sft_data = has_conversations or (bool(data) and stages == ["sft"] and not domains)

        if is_sft_data and "sft" not in stages:
            raise InputError(
                f"{data} holds conversations, which only SFT reads. Give questions and answers, or an --env."
            )
        if data and not is_sft_data and not eval_data:
            raise InputError("Training on questions and answers needs held-out ones too. Give them with --eval-data.")
        if is_sft_data and not domains and stages != ["sft"]:
            raise InputError(f"{stages[1]} needs tasks, and {data} holds conversations. Give an --env too.")

        if not domains and not is_sft_data:
            names = [key.partition("/")[0] for key in teachers if key] or ["general"]
            domains = dict.fromkeys(names, "math" if data else "tiny/general")
        if "" in teachers:  # a teacher for every domain that has none of its own
            teachers = dict.fromkeys(domains, teachers[""]) | {key: teachers[key] for key in teachers if key}
        paths = [Path(path) if path else None for path in (data, eval_data)]
        return cls(stages, model, paths[0], paths[1], is_sft_data, domains, teachers)

    @property
    def efforts(self) -> list[Effort]:
        """All three only where a student will bring their experts together."""
        if "rl" in self.stages and "distill" in self.stages:
            return list(EFFORTS)
        return [effort for effort in EFFORTS if any(key.endswith(f"/{effort}") for key in self.teachers)] or ["max"]


def _text(request: _Request, folder: Path) -> str:
    """The recipe, for a file in `folder`."""

    def relative(path: str | Path) -> str:
        return _scalar(os.path.relpath(Path(path).expanduser().resolve(), folder))

    def model(name: str | Path) -> str:
        return relative(name) if Path(name).expanduser().is_dir() else _scalar(str(name))

    stages, data, eval_data = request.stages, request.data, request.eval_data
    sections = [_HEAD.format(schema=SCHEMA, stages=", ".join(stages)), _MODEL.format(model(request.model))]
    if request.domains:
        lines = ["domains:  # `k3rl env list` names more, and `k3rl env new` starts one of your own"]
        for name, env in request.domains.items():
            lines.append(f"  {_scalar(name)}: {{env: {relative(env) if source_file(env) else _scalar(env)}}}")
        if data and eval_data and not request.is_sft_data:
            lines.append(f"data: {{train: {relative(data)}, eval: {relative(eval_data)}}}")
        sections += ["\n".join(lines), _TASKS.format(", ".join(request.efforts))]
    if "sft" in stages:
        lines = [_SYNTH] if request.domains else []
        lines.append(_sft_section(data if request.is_sft_data else None))
        if data and request.is_sft_data:
            lines.append(f"  data: {relative(data)}")
            if eval_data:
                lines.append(f"  eval: {{data: {relative(eval_data)}, every: 10}}")
        sections.append("\n".join(lines))
    if "rl" in stages:
        sections.append(f"{_BUDGETS if len(request.efforts) > 1 else _NO_BUDGETS}\n{_RL}")
    if "distill" in stages or request.teachers:
        lines = [_DISTILL]
        if request.teachers:
            lines.append("  teachers:  # by DOMAIN or DOMAIN/EFFORT")
            lines += [f"    {_scalar(key)}: {model(teacher)}" for key, teacher in request.teachers.items()]
        sections.append("\n".join(lines))
    return "\n\n".join(sections) + "\n"


def write_recipe(
    file: str | Path = "recipe.yaml",
    *,
    stages: Sequence[str] = (),
    model: str | Path = MODEL,
    data: str | Path | None = None,
    eval_data: str | Path | None = None,
    domains: Mapping[str, str] | None = None,
    teachers: Mapping[str, str | Path] | None = None,
) -> Path:
    """Write a recipe that has been checked, and the schema beside it. Nothing is overwritten.

    `domains` gives each one's environment. Without `stages`, `teachers` mean distillation, conversations with no
    domain mean SFT, and anything else means all three.
    """
    file = Path(file).expanduser()
    folder = file.resolve().parent
    if os.path.lexists(file):
        raise InputError(f"{file} exists, and is left as it is. Name a new file.")
    text = _text(_Request.of(stages, model, data, eval_data, domains or {}, teachers or {}), folder)

    recipe = load_recipe(yaml.safe_load(text), folder=folder)
    preflight.check_environments(recipe)
    preflight.check_teachers(recipe)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as out:
            out.write(text)
        with suppress(FileExistsError), (folder / SCHEMA).open("x") as out:
            json.dump(recipe_schema(), out, indent=1)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Name another file.") from None
    return file
