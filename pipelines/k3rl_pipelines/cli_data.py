"""The commands that make data. Heavy imports wait inside them."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from k3rl.errors import InputError
from k3rl_pipelines.cli_options import BackendName, EffortName, EnvOptions, Json, SandboxOption, word

MaxTokens = Annotated[int, typer.Option(min=1, help="Generated in one episode.")]


def _report(counts: dict[str, int], as_json: bool) -> None:
    print(json.dumps(counts) if as_json else "\n".join(f"{k.replace('_', ' '):<16}{n:>7}" for k, n in counts.items()))


def collect(
    model: Annotated[str, typer.Argument(help="A model's or an adapter's folder, or a Hub name.")],
    env: Annotated[str, typer.Option(help="An environment's name, or FILE.py.")],
    out: Annotated[Path, typer.Option(help="The JSONL file of conversations.")],
    option: EnvOptions = None,
    n: Annotated[int, typer.Option(min=1, help="Training tasks.")] = 200,
    samples: Annotated[int, typer.Option(min=1, help="Episodes of each task.")] = 4,
    effort: EffortName = EffortName.max,
    seed: int = 0,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 1.0,
    max_tokens: MaxTokens = 1024,
    data: Annotated[Path | None, typer.Option(help="The training problems of --env math.")] = None,
    held_out: Annotated[Path | None, typer.Option(help="Its held-out problems, which are never collected.")] = None,
    sandbox: SandboxOption = BackendName.bubblewrap,
    as_json: Json = False,
) -> None:
    """Turn a model's verified rollouts into SFT data."""
    if (env == "math") != bool(data) or bool(data) != bool(held_out):
        raise InputError("--env math needs --data FILE and --held-out FILE, and no other environment reads them.")
    from k3rl_envs.registry import DataConfig, load_environment
    from k3rl_pipelines import collect as making
    from k3rl_pipelines.commands import model_runner
    from k3rl_pipelines.recipe_file import parse_options
    from k3rl_sandbox import SandboxConfig, Sandboxes

    options, config = parse_options(option or []), SandboxConfig(backend=word(sandbox))
    making.check_writable(out, data, held_out, *(Path(str(v)) for k, v in options.items() if k.endswith("path")))
    with redirect_stdout(sys.stderr):
        environment = load_environment(env, DataConfig(train=data, eval=held_out), options)
        runner = model_runner(model, {env: environment}, max_tokens, Sandboxes(config))
        counts = making.collect(runner, env, out, n, samples, word(effort), seed, temperature)
    _report(counts, as_json)


def tasks(
    documents: Annotated[Path, typer.Argument(help="A text file, a folder of them, or a file of rows with 'text'.")],
    writer: Annotated[str, typer.Option(help="The model that writes: its name at --url, a folder or a Hub name.")],
    out: Annotated[Path, typer.Option(help="The JSONL file of questions and answers.")],
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint; its key is $K3RL_API_KEY.")] = None,
    option: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Of the writer.")] = None,
    held_out: Annotated[Path | None, typer.Option(help="Put about one question in eight here instead.")] = None,
    n: Annotated[int, typer.Option(min=1, help="Questions to write, before the solver's filter.")] = 200,
    depth: Annotated[int, typer.Option(min=1, help="Levels of the concept graph.")] = 3,
    breadth: Annotated[int, typer.Option(min=1, help="Finer concepts under each.")] = 4,
    solver: Annotated[str | None, typer.Option(help="A folder or Hub name whose pass rate filters them.")] = None,
    samples: Annotated[int, typer.Option(min=1, help="The solver's tries at each question.")] = 8,
    min_pass: Annotated[float, typer.Option(min=0, max=1)] = 0.1,
    max_pass: Annotated[float, typer.Option(min=0, max=1)] = 0.9,
    max_tokens: MaxTokens = 1024,
    seed: int = 0,
    as_json: Json = False,
) -> None:
    """Write questions and answers from documents, over a graph of their concepts."""
    if solver and not any(min_pass <= passed / samples <= max_pass for passed in range(samples + 1)):
        raise InputError(f"No pass rate of {samples} samples lies from --min-pass {min_pass} to --max-pass {max_pass}.")
    from pydantic import ValidationError

    from k3rl_envs.concepts.corpus import Corpus
    from k3rl_envs.judge.agent import Agent
    from k3rl_envs.judge.models import ModelConfig
    from k3rl_pipelines import collect as making
    from k3rl_pipelines.commands import model_runner
    from k3rl_pipelines.recipe_file import parse_options
    from k3rl_sandbox import Sandboxes

    try:
        config = ModelConfig.model_validate({"model": writer, "url": url} | parse_options(option or []))
    except ValidationError as error:
        raise InputError(f"The writer's {(problem := error.errors()[0])['loc'][0]}: {problem['msg']}.") from None
    making.check_writable(out, documents, held_out)
    if held_out:
        making.check_writable(held_out, documents)
    with redirect_stdout(sys.stderr):
        corpus = Corpus(documents)
        runner = model_runner(solver, {}, max_tokens, Sandboxes()) if solver else None
        rows, counts = making.write_tasks(Agent(config), corpus, out, n, depth, breadth, seed)
        if runner:
            rows, refused = making.filter_tasks(runner, rows, out, samples, min_pass, max_pass, seed)
            counts |= refused
    _report(counts | making.save_tasks(rows, out, held_out), as_json)
