"""An export's model card. It is meant to be published, so it holds no secret, path or host of the run's machines."""

import re
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from k3rl.secrets import hide
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.report import build_report
from k3rl_pipelines.rundir import RunDirectory

CARD = "README.md"
#: The sections that say where and how a run was carried out, not what it learnt.
_LOCAL = {"placement", "parallel", "ray", "engine", "checkpoint", "tracking"}
_HOST = re.compile(r"(?<=://)[^/\s]+")
_FOLDERS = re.compile(r"(?:(?<![\w/.<-])|(?<=file://))~?/(?:[^\s/]+/)+")
_EFFORT = (
    "In training, the system message ended in a line such as `Reasoning effort: {}`, so give it one. "
    "If the chat template has no system role, that line and a blank one open the first user message."
)


def model_name(job: str) -> str:
    return "student" if job == "distill" else job.removeprefix("rl/")


def is_hub_name(model: object) -> bool:
    """Rather than a folder, which may be gone."""
    return isinstance(model, str) and not model.startswith(("/", ".", "~")) and not Path(model).is_dir()


def public(value: Any) -> Any:
    """Settings with each path cut to its last name, and each URL without its host."""
    if isinstance(value, dict):
        return {public(key): public(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [public(inner) for inner in value]
    if not isinstance(value, str):
        return value
    if value.startswith(("/", "~/")):  # all of it is a path, whose folders may have spaces
        return value.rstrip("/").rpartition("/")[2]
    return _FOLDERS.sub("", _HOST.sub("HOST", value))


def _licence(card: bytes) -> dict[str, Any]:
    with suppress(yaml.YAMLError):
        head = re.match(rb"\s*---\s(.*?)\n---", card, re.DOTALL)
        if head and isinstance(fields := yaml.safe_load(head[1]), dict):
            return {key: fields[key] for key in ("license", "license_name", "license_link") if key in fields}
    return {}


def _fenced(language: str, text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _percent(cell: dict[str, Any]) -> str:
    return "{:.1%} ({:.1%} to {:.1%})".format(cell["success"], *cell["interval"])


@dataclass(frozen=True)
class Card:
    recipe: Recipe
    run: RunDirectory
    job: str
    k3: bool
    base: str | None = None  # of an adapter
    drafts: bool = False  # whether a draft model comes with it

    def text(self, inherited: bytes) -> str:
        """`inherited` is the starting model's card, whose licence holds for this one too."""
        start = self.recipe.model.path
        parent = self.base or start
        fields = {
            "library_name": "k3rl" if self.k3 else "peft" if self.base else "transformers",
            "pipeline_tag": "text-generation",
            "tags": ["k3rl"],
            **({"base_model": parent} if is_hub_name(parent) else {}),
            **_licence(inherited),
        }
        release = "k3rl"
        with suppress(PackageNotFoundError):
            release += f" {version('k3rl')}"
        stage, name = self.job.split("/")[0], model_name(self.job)
        titles = {"sft": "The SFT model", "rl": f"The RL expert `{name}`", "distill": "The distilled student"}
        settings = public(hide(self.recipe.model_dump(mode="json", exclude=_LOCAL, exclude_defaults=True)))
        paragraphs = [
            f"---\n{yaml.safe_dump(fields, sort_keys=False)}---",
            f"# {titles.get(stage, 'A model and its draft')}",
            f"Post-trained with {release} from {f'`{public(start)}`' if start else 'random weights'}.",
            *("## Use", *self._use()),
            *("## Scores", *(self._scores() or ["This model had not been evaluated when it was exported."])),
            *(self._draft() if self.drafts else ()),
            "## Recipe",
            "The settings that differ from the defaults, without folders, hosts, secrets or the cluster's layout.",
            _fenced("yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)),
        ]
        return "\n\n".join(paragraphs) + "\n"

    def _use(self) -> list[str]:
        dtype = self.recipe.model.dtype
        precision = f"It was trained in {dtype}, and a lower precision changes its logits. Below, `folder` is this one."
        if self.k3:
            code = f"import torch\nimport k3rl\n\nmodel = k3rl.load_model(folder, torch.{dtype})\n"
            engine = self.recipe.engine
            if self.recipe.model.qat and not (engine.backend == "vllm" and engine.vllm.expert_inputs == "bf16"):
                code += "model.set_qat(True)  # MXFP8 inputs for the MXFP4 experts\n"
            form = f"a LoRA adapter over `{self.base}`" if self.base else "a checkpoint in Kimi K3's release format"
            return [f"This is {form}. {precision}", _fenced("python", code + "chat = k3rl.load_chat(folder)")]
        effort = self.job.rpartition("/")[2] if self.job.startswith("rl/") else "max"
        source = 'f"{folder}/base"' if self.base == "./base" else repr(self.base) if self.base else "folder"
        lines = [
            *(["from peft import PeftModel"] if self.base else []),
            "from transformers import AutoModelForCausalLM, AutoTokenizer\n",
            f'model = AutoModelForCausalLM.from_pretrained({source}, dtype="{dtype}")',
            *(["model = PeftModel.from_pretrained(model, folder)"] if self.base else []),
            "tokenizer = AutoTokenizer.from_pretrained(folder)",
            f'messages = [{{"role": "system", "content": "Reasoning effort: {effort}"}}, '
            '{"role": "user", "content": "Hello"}]',
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
            "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=64)[0]))",
        ]
        return [_EFFORT.format(effort), precision, _fenced("python", "\n".join(lines))]

    def _draft(self) -> list[str]:
        text = "`draft/` holds a draft model for speculative decoding, which `k3rl serve` uses."
        if measured := self.run.result("draft")["draft"]:
            text += (
                " On held-out tasks, {accepted:.2f} of its {proposed} proposals were accepted in a step, "
                "which gave {tokens:.2f} tokens for each pass of the model."
            ).format(**measured)
        return ["## Draft model", text]

    def _scores(self) -> list[str]:
        report = build_report(self.recipe, self.run)
        scores, loss = report["eval"], report["held_out"].get(self.job, {}).get("loss")
        said = [] if loss is None else [f"Its loss on held-out conversations is {loss:.4g} nats a token."]
        cells = scores[{"sft": "sft", "draft": "sft", "distill": "student"}.get(self.job, "experts")]
        if self.job.startswith("rl/"):
            cells = {name: cell for name, cell in cells.items() if name == model_name(self.job)}
        if not cells:
            return said
        before = {} if self.job in ("sft", "draft") else scores["sft"]
        rows = [["Domain/effort", "Tasks", "Success", "Mean tokens", "Success at the start"], ["---"] * 5]
        for name, cell in cells.items():
            start = _percent(before[name]) if name in before else ""
            rows.append([name, str(cell["n"]), _percent(cell), f"{cell['mean_tokens']:.0f}", start])
        return [
            *said,
            f"The verifier's pass rate on held-out tasks at temperature {self.recipe.eval.temperature:g}, with its 95% "
            f"interval." + (" The start is the model before RL and distillation." if before else ""),
            "\n".join(f"| {' | '.join(row[: 5 if before else 4])} |" for row in rows),
        ]
