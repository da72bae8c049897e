"""A run's two pictures: its learning curves, and success against tokens."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from k3rl.chat import EFFORTS
from k3rl.files import atomic
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.report import MODELS
from k3rl_pipelines.rundir import RunDirectory

_COLOURS = {"sft": "#888888", "experts": "#e69f00", "student": "#0072b2"}
_MARKERS = {"max": "^", "high": "s", "low": "v"}


def _series(run: RunDirectory, jobs: list[str], metric: str) -> list[float]:
    """One metric through consecutive jobs."""
    return [row.get(metric, float("nan")) for job in filter(run.is_done, jobs) for row in run.metrics(job)]


def _curves(recipe: Recipe, run: RunDirectory) -> Figure:
    figure = Figure((13, 3.2), layout="constrained")
    sft, success, tokens, distill = figure.subplots(1, 4)
    for axes, job, metric, title in (
        (sft, "sft", "loss", "SFT loss"),
        (distill, "distill", "reverse_kl", "MOPD reverse KL"),
    ):
        axes.plot(_series(run, [job], metric), color=_COLOURS["student"], linewidth=1)
        axes.set(title=title)
    if sft.lines[0].get_xydata().size:
        sft.set_yscale("log")
    for axes, metric, title in (success, "success", "RL success"), (tokens, "mean_tokens", "RL tokens"):
        for domain in recipe.domains:
            axes.plot(_series(run, [f"rl/{domain}/{e}" for e in EFFORTS], metric), label=domain, linewidth=1)
        for n in (1, 2):
            axes.axvline(n * recipe.rl.steps - 0.5, color="#bbbbbb", linewidth=0.8)
        axes.set(title=f"{title}: max | high | low")
    success.legend(frameon=False)
    for axes in figure.axes:
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def _results(recipe: Recipe, cells: dict[str, Any]) -> Figure:
    figure = Figure((max(5.5, 3.6 * len(recipe.domains)), 3.4), layout="constrained")
    for axes, domain in zip(figure.subplots(1, len(recipe.domains), sharey=True, squeeze=False)[0], recipe.domains):
        for who, label in MODELS.items():
            own = {effort: cells[who][f"{domain}/{effort}"] for effort in EFFORTS if f"{domain}/{effort}" in cells[who]}
            points = [(cell["mean_tokens"], 100 * cell["success"]) for cell in own.values()]
            axes.plot(*zip(*points), color=_COLOURS[who], label=label)
            for (x, y), (effort, cell) in zip(points, own.items()):
                axes.vlines(x, *(100 * end for end in cell["interval"]), color=_COLOURS[who], linewidth=0.8)
                axes.plot(x, y, _MARKERS[effort], color=_COLOURS[who], label=effort if who == "sft" else None)
        axes.set(title=domain, xlabel="mean generated tokens")
    figure.axes[0].set(ylabel="held-out success (%)", ylim=(0, None))
    handles = dict(zip(*reversed(figure.axes[0].get_legend_handles_labels())))
    order = [label for label in (*MODELS.values(), *EFFORTS) if label in handles]
    figure.legend([handles[label] for label in order], order, loc="outside right center", frameon=False)
    return figure


def write_plots(recipe: Recipe, run: RunDirectory, report: dict[str, Any]) -> list[Path]:
    figures = {}
    if run.is_done("sft"):
        figures[run.path / "plots/curves.png"] = _curves(recipe, run)
    if report["eval"]["sft"]:
        figures[run.path / "plots/results.png"] = _results(recipe, report["eval"])
    for path, figure in figures.items():
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        with atomic(path) as scratch:
            figure.savefig(scratch, format="png", dpi=110)
    return list(figures)
