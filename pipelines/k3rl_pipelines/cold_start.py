"""The `synth` job, which writes SFT's conversations, and the reading of them. Both stream."""

import functools
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from k3rl import synthesis
from k3rl.chat import ChatFormat, Conversation, load_chat, render
from k3rl.data.conversations import read_conversations
from k3rl.data.shelf import Shelf
from k3rl.errors import RunError
from k3rl.files import read_lines, remove, write_lines
from k3rl.model.store import save_model
from k3rl.rollout import Episode
from k3rl.rollout.ledger import Ledger, Play, play_with
from k3rl.trajectory import Segment
from k3rl_pipelines.recipe import Recipe
from k3rl_pipelines.rundir import RunDirectory
from k3rl_pipelines.workbench import Workbench

_log = logging.getLogger(__name__)


def tasks_to_try(recipe: Recipe) -> dict[str, int]:
    return {name: max(1, round(recipe.synth.tasks * domain.weight)) for name, domain in recipe.domains.items()}


def _file(run: RunDirectory) -> Path:
    return run.path / "synth/conversations.jsonl"


def _conversations(run: RunDirectory) -> Iterator[Conversation]:
    return map(Conversation.from_json, read_lines(_file(run)))


def synthesize(bench: Workbench, run: RunDirectory, ledger: Ledger) -> dict[str, Any]:
    """Keep the demonstrations that pass. Where there is none, the starting model makes an attempt."""
    recipe, team = bench.recipe, bench.team
    tried, kept = tasks_to_try(recipe), Counter[str]()

    @functools.cache
    def by_model(path: str) -> Play:
        return play_with(bench.runner(bench.open_to_sample(path), load_chat(path)))

    def play(
        name: str, episodes: Sequence[Episode], record: Callable[[Episode], None], stop: Callable[[], bool]
    ) -> None:
        synthesis.play_demonstrations(bench.environments[name], episodes, bench.sandboxes, recipe.rollout, record, stop)
        unplayed = [episode for episode in episodes if not episode.ending]
        if recipe.model.path and any(team.gather([bool(unplayed) and not stop()])):
            by_model(recipe.model.path)(unplayed, record, stop)

    def conversations() -> Iterator[Conversation]:
        for name, count in tried.items():
            planned = synthesis.plan_episodes(bench.environments[name], name, count, recipe.seed)
            for episode in ledger.played(name, planned, functools.partial(play, name)):
                kept[name] += episode.success
                yield from (*episode.earlier, episode.conversation) if episode.success else ()
            if team.leads:
                _check_yield(recipe, name, kept[name], count, ledger)
        yield from read_conversations(recipe.synth.extra_path) if recipe.synth.extra_path else ()

    if team.leads:
        write_lines(_file(run), map(Conversation.to_json, conversations()))
        if recipe.model.path is None:
            save_model(bench.new_model(_conversations(run)), run.model("synth"), training_state=True)
    else:
        deque(conversations(), maxlen=0)
    return {"tried": tried, "kept": kept}


def _check_yield(recipe: Recipe, name: str, kept: int, tried: int, ledger: Ledger) -> None:
    if not (kept or recipe.model.path or recipe.synth.extra_path):
        remove(ledger.folder)  # so that the mended environment is tried
        raise RunError(
            f"No demonstration of {name} passed its verifier, and a new model cannot learn without any. "
            "Define or mend the environment's `demonstrate`, or start from a trained model with model.path."
        )
    if kept < tried:
        _log.warning("%s: %d of %d solutions passed the verifier.", name, kept, tried)


def sft_data(run: RunDirectory, chat: ChatFormat, context: int) -> tuple[Shelf[Segment], int]:
    """The conversations that fit in `context`, as tokens, and the number that do not."""
    fits = Counter[bool]()

    def fitting() -> Iterator[Segment]:
        for conversation in _conversations(run):
            segment = render(chat, conversation)
            fits[len(segment.tokens) <= context] += 1
            if len(segment.tokens) <= context:
                yield segment

    return Shelf(fitting()), fits[False]
