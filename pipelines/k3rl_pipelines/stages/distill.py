"""The `distill` stage: on-policy distillation of the experts, or of the user's teachers, into one student."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from k3rl.errors import InputError, suggest
from k3rl.model.base import LanguageModel
from k3rl.rollout import Runner
from k3rl.train.held_out import HeldOutTasks
from k3rl.train.loop import PolicyLoop
from k3rl_pipelines.config.recipe import Cell
from k3rl_pipelines.runs.directory import RunDirectory
from k3rl_pipelines.stages.context import Job, JobContext, Result
from k3rl_pipelines.stages.models import Evaluated, Model, Models
from k3rl_pipelines.stages.policy import POLICY_CHARTS, PolicyStage
from k3rl_pipelines.stages.stage import Footprint
from k3rl_pipelines.stages.teachers import open_teachers
from k3rl_teachers.distill import DistillConfig, Mopd


class DistillStage(PolicyStage[DistillConfig]):
    config_class = DistillConfig
    section = "distill"
    title = "Distillation"
    charts = ("reverse_kl", *POLICY_CHARTS, "grad_norm")
    plots: ClassVar[Mapping[str, str]] = {"reverse_kl": "reverse KL"}

    def _teacher(self, cell: Cell) -> Model | None:
        given = self.config.teacher_of(*cell)
        return Model(given=given) if given else self.before.experts.get(cell)

    @property
    def teachers(self) -> dict[Cell, Model]:
        """The user's own, or else the latest experts."""
        return {cell: teacher for cell in self.recipe.cells if (teacher := self._teacher(cell))}

    @property
    def _last_experts(self) -> list[Model]:
        """Each domain's, at its lowest effort."""
        return list({domain: model for (domain, _), model in self.before.experts.items() if model.job}.values())

    @property
    def _teachers_fit_engines(self) -> bool:
        """An engine can take only the student's own architecture, and adapters only over its own base."""
        return not self.config.teachers and self.before.experts_base == self.before.base

    def check(self) -> None:
        super().check()
        recipe, before = self.recipe, self.before
        known = [*recipe.domains, *(f"{domain}/{effort}" for domain in recipe.domains for effort in recipe.efforts)]
        for setting, keys in ("teachers", self.config.teachers), ("mix", self.config.mix):
            for key in keys:
                if key not in known:
                    raise InputError(
                        f"{self.name}.{setting}: '{key}' is not among this recipe's domains and efforts. "
                        f"{suggest(key, known)}"
                    )
        for domain, effort in recipe.cells:
            if not self._teacher((domain, effort)):
                raise InputError(
                    f"Without RL before it, each domain needs a teacher. Give {self.name}.teachers.{domain}."
                )
        follows_sft_and_rl = before.are_experts_latest and before.base.job and before.single == before.base
        if self.config.start == "experts" and not (follows_sft_and_rl and recipe.model.lora):
            raise InputError(
                f"{self.name}.start=experts adds up the adapters that RL trained on the SFT model, so it needs "
                f"model.lora, and the stages sft and rl right before it. Set {self.name}.start=sft."
            )

    def jobs(self) -> list[Job]:
        by_effort = sorted(self.teachers, key=lambda cell: self.recipe.efforts.index(cell[1]))
        needs = tuple(job for cell in by_effort for job in self.teachers[cell].needs)
        if not (needs and self.before.are_experts_latest):  # otherwise the experts have waited for it
            needs += self.before.single.needs
        return [Job(self.name, needs, team=True, makes_model=True)]

    def parents(self, job: Job) -> list[Model]:
        return list(dict.fromkeys([self.before.single, *self.teachers.values()]))

    def after(self) -> Models:
        return self.before.with_single(Model(self.name))

    def evaluated(self) -> list[Evaluated]:
        base, student = self.before.base, dict.fromkeys(self.recipe.cells, Model(self.name))
        if self.is_added:
            return [Evaluated(self.name, self.name, student, base)]
        columns = [Evaluated("student", "Student", student, base)]
        if not self.before.experts:
            key, label = ("teachers", "Teacher") if "rl" in self.recipe.stages else ("experts", "Expert")
            columns.insert(0, Evaluated(key, label, self.teachers, base, are_teachers=True))
        return columns

    def model_name(self, job: Job) -> str:
        return self.name if self.is_added else "student"

    def model_title(self, job: Job) -> str:
        return "The distilled student"

    def other_models(self) -> dict[str, str]:
        return {f"{self.name}.teachers.{key}": model for key, model in self.config.teachers.items()}

    def choosing_tasks(self, domain: str) -> HeldOutTasks:
        return self.config.eval

    def footprint(self) -> Footprint:
        lora = self.recipe.model.lora
        adapters = len(self._last_experts) if self.config.start == "experts" else 1
        return Footprint(
            samples=True,
            swaps_weights=True,
            trainer=self.config,
            adapter_rank=adapters * lora.rank if lora else 0,
            teachers=len(self.teachers),
            uses_teacher_workers=True,
            teachers_fit_engines=self._teachers_fit_engines,
        )

    def tasks_seen(self, domain: str, run: RunDirectory) -> dict[str, int]:
        share = sum(part for (own, _), part in self.config.shares(list(self.teachers)).items() if own == domain)
        return {self.name if self.is_added else "distillation": round(share * self.config.steps * self.config.problems)}

    def open_policy(self, context: JobContext) -> tuple[LanguageModel, Runner]:
        if self.config.start == "experts":
            model = self._sum_of_experts(context)
        else:
            model = context.open_to_train(self.before.single)
        return model, self._runner(context, model)

    def _sum_of_experts(self, context: JobContext) -> LanguageModel:
        """The SFT model, with each domain's last adapter side by side in one whose rank is the sum of theirs."""
        from k3rl.model import lora

        adapters = [context.run.model(expert.job) for expert in self._last_experts]
        with tempfile.TemporaryDirectory() as folder:
            lora.stack_adapters(adapters, Path(folder), str(self.before.base.path(context.run)))
            return context.worker.open_to_train(Path(folder), adapter=True)

    def run(self, context: JobContext) -> Result:
        config, cells = self.config, list(self.teachers)
        model, runner = self.open_policy(context)
        callbacks = [self._recorder(context, runner, taught=True), *self._held_out_evaluation(context, runner, cells)]
        paths = {"/".join(cell): teacher.path(context.run) for cell, teacher in self.teachers.items()}
        with open_teachers(context.worker, paths, model, self._teachers_fit_engines) as teachers:
            algorithm = Mopd(model, teachers, runner, cells, config, self.seed)
            loop = PolicyLoop(model, runner, algorithm, config, context.team, context.checkpoints)
            result = context.train(model, loop.steps, config.steps, callbacks)
        context.save_model(model, self.before.single.path(context.run))
        return result
