"""The `draft` stage, which trains a draft model for speculative decoding of the run's last model."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import astuple, replace
from itertools import islice
from typing import ClassVar, cast

from k3rl.chat import ChatFormat, load_chat
from k3rl.data.conversations import iter_conversations
from k3rl.data.disk_list import DiskList
from k3rl.engine import BuiltinEngine
from k3rl.engine.speculation import Tally
from k3rl.errors import InputError, RunError
from k3rl.model import sharding
from k3rl.model.base import LanguageModel
from k3rl.model.draft_store import save_draft
from k3rl.model.k3 import K3Model
from k3rl.model.k3.draft import Draft
from k3rl.model.locate import is_k3, locate_base
from k3rl.rollout import Episode
from k3rl.rollout.episode_log import roll_out_with
from k3rl.seeds import derive
from k3rl.train.draft import DraftConfig, train_draft
from k3rl.types import Segment
from k3rl_pipelines.config.trees import Tree
from k3rl_pipelines.runs.directory import RunDirectory
from k3rl_pipelines.stages.context import Job, JobContext, Result
from k3rl_pipelines.stages.models import Model, Models
from k3rl_pipelines.stages.sft import tokenized
from k3rl_pipelines.stages.stage import Footprint, Stage
from k3rl_pipelines.stages.worker import Worker
from k3rl_teachers.distill import problems

_log = logging.getLogger(__name__)


class DraftStage(Stage[DraftConfig]):
    config_class = DraftConfig
    section = "draft"
    also_reads = ("sft.data",)
    length_keys = ("steps",)
    title = "Draft model"
    charts = ("loss", "acceptance", "grad_norm")
    plots: ClassVar[Mapping[str, str]] = {"acceptance": "acceptance"}

    @property
    def target(self) -> Model:
        assert self.before.sole
        return self.before.sole

    @property
    def _samples_its_data(self) -> bool:
        return bool(self.recipe.domains and self.config.episodes)

    def check(self) -> None:
        if self.recipe.stages[-1] != self.name:
            raise InputError(f"A draft is for the model that the run exports. Put {self.name} last in stages.")
        if not self.before.sole:
            raise InputError("A draft is for one model, but RL leaves several. Add distill, or take draft out.")
        if not (self._samples_its_data or self.before.conversations or self.recipe.sft.data):
            raise InputError("The draft has no data. Give sft.data=FILE, or domains and a draft.episodes above 0.")

    def jobs(self) -> list[Job]:
        return [Job(self.name, self.target.needs, team=True)]

    def after(self) -> Models:
        return replace(self.before, draft=Model(self.name))

    def footprint(self) -> Footprint:
        return Footprint(samples=True, draft=self.config)

    def report(self, job: Job, run: RunDirectory, report: Tree) -> None:
        result = run.result(job.name)
        report["draft"] = result.get("draft")
        if result["steps"]:
            report["models"]["draft"] = f"{job.name}/model"

    def run(self, context: JobContext) -> Result:
        worker, config, team = context.worker, self.config, context.team
        source = self.target.path(context.run)
        if not is_k3(locate_base(source)):
            if team.is_rank_zero:
                _log.warning("Only a K3 model can have a draft, so none is trained.")
            return {}
        target = cast(K3Model, worker.open_to_sample(source))
        chat = load_chat(self.before.base.path(context.run))
        data = self._data(context, target, chat)
        seed = derive("draft", self.seed)
        draft = Draft.new(target, config.experts, seed).to(worker.device)
        draft.set_qat(self.recipe.model.qat is not False)
        for metrics in train_draft(draft, target, data, config, seed, team, context.checkpoints):
            context.log(metrics, config.steps)
        save_draft(draft, target, context.run.model(self.name), writes=team.is_rank_zero)
        team.barrier()
        can_decode = config.eval_tasks and not sharding.is_sharded(target.head)
        return {"steps": config.steps, "draft": self._acceptance(context, target, chat) if can_decode else None}

    def _data(self, context: JobContext, model: LanguageModel, chat: ChatFormat) -> DiskList[Segment]:
        """The model's own attempts at training tasks, right or wrong; without any, SFT's conversations."""
        if self._samples_its_data:
            runner = context.worker.runner(model, chat)
            planned = self._episodes(context.worker)
            finished = context.episode_log().finished("samples", planned, roll_out_with(runner, verify=False))
            data = DiskList(segment for e in finished for segment in e.trajectory.segments if segment.loss_tokens)
            runner.engine.sleep()
        else:
            of_sft = self.before.conversations
            conversations = of_sft(context.run) if of_sft else iter_conversations(self.recipe.sft.data)
            longest = min(self.recipe.rollout.max_context, model.context_length)
            data, _ = tokenized(conversations, chat, longest, context.team)
        if not data:
            raise RunError("The draft has nothing to train on. Give sft.data=FILE, or domains and draft.episodes.")
        return data

    def _episodes(self, worker: Worker) -> Iterator[Episode]:
        seed, length = derive("draft", self.seed), self.recipe.rollout.curriculum.first
        equal_shares = dict.fromkeys(self.recipe.cells, 1.0)
        drawn = islice(problems(worker.environments, equal_shares, seed), self.config.episodes)
        for number, problem in enumerate(drawn):
            own_seed = derive(seed, number)
            yield Episode(problem.domain, problem.task.at(length), problem.effort, own_seed, own_seed)

    def _acceptance(self, context: JobContext, model: LanguageModel, chat: ChatFormat) -> dict[str, float] | None:
        """What speculative decoding of held-out tasks gains in a pass of the model."""
        config = self.recipe.engine.model_copy(
            update={"backend": "builtin", "draft_path": context.run.model(self.name)}
        )
        engine = BuiltinEngine(model, config)
        assert engine.drafter
        episodes = context.team.share(held_out_episodes(context.worker, self.config.eval_tasks))
        context.worker.runner(model, chat, engine).roll_out(episodes, self.recipe.eval.temperature, verify=False)
        tally = Tally(*context.team.sum(*astuple(engine.drafter.tally)))
        return {"proposed": config.draft_tokens} | tally.per_step() if tally.steps else None


def held_out_episodes(worker: Worker, tasks: int) -> list[Episode]:
    """So many for each domain and effort."""
    return [episode for cell in worker.recipe.cells for episode in worker.held_out(*cell, tasks)]
