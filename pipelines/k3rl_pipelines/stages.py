"""The stage graph: each stage's jobs, what they wait for, and which settings shape them."""

from dataclasses import dataclass

from k3rl.chat import EFFORTS
from k3rl.errors import InputError, suggest
from k3rl_pipelines.recipe import Recipe
from k3rl_teachers.experts import previous_effort

STAGES = ("synth", "sft", "budgets", "rl", "distill", "eval", "export")
#: Stages that only prepare another, and so run with it under --only.
_PREPARED_BY = {"sft": "synth", "rl": "budgets"}
#: Settings that change how a run is carried out, not what it means.
_FREE: tuple[str, ...] = ("placement.", "tracking.", "engine.", "sandbox.", "checkpoint.", "deterministic")
_FREE += ("parallel.", "ray.", "rollout.max_episodes", "rollout.sandbox_retries", "code.")
_FREE += ("rollout.reward_seconds", "rollout.checkpoint_ticks")
#: The stage whose models each part of the evaluation measures.
_EVALUATED = {"eval/sft": "sft", "eval/experts": "rl", "eval/student": "distill"}


@dataclass(frozen=True)
class Job:
    name: str  # also its folder in the run directory
    needs: tuple[str, ...] = ()
    team: bool = False  # whether all workers share it

    @property
    def stage(self) -> str:
        return self.name.split("/")[0]

    @property
    def arguments(self) -> list[str]:
        return self.name.split("/")[1:]


def all_jobs(recipe: Recipe) -> list[Job]:
    domains = list(recipe.domains)
    experts = [
        Job(f"rl/{domain}/{effort}", (f"rl/{domain}/{before}" if before else f"budgets/{domain}",))
        for effort, before in zip(EFFORTS, map(previous_effort, EFFORTS))
        for domain in domains
    ]
    return [
        Job("synth", team=True),
        Job("sft", ("synth",), team=True),
        *(Job(f"budgets/{domain}", ("sft",)) for domain in domains),
        *experts,
        Job("distill", tuple(job.name for job in experts), team=True),
        *(Job(f"eval/sft/{domain}", ("sft",)) for domain in domains),
        *(Job(f"eval/experts/{domain}", (f"rl/{domain}/{EFFORTS[-1]}",)) for domain in domains),
        *(Job(f"eval/student/{domain}", ("distill",)) for domain in domains),
        Job("export", ("distill",), team=recipe.parallel.shard),
    ]


def chosen_stages(until: str | None, only: str | None) -> list[str]:
    if until and only:
        raise InputError("Give --until or --only, not both.")
    if (name := until or only) and name not in STAGES:
        raise InputError(f"There is no stage '{name}'. {suggest(name, STAGES)}")
    if only:
        return [stage for stage in STAGES if stage in (only, _PREPARED_BY.get(only))]
    return list(STAGES[: STAGES.index(until) + 1] if until else STAGES)


def folders_shaped_by(key: str) -> tuple[str, ...]:
    """The folders of a run whose results would differ if the setting `key` did."""
    section = key.split(".")[0]
    if key.startswith(_FREE):
        return ()
    if section == "eval":
        return tuple(_EVALUATED)
    later = STAGES[STAGES.index(section) :] if section in STAGES else STAGES
    return (*(stage for stage in later if stage != "eval"), *(f for f, stage in _EVALUATED.items() if stage in later))
