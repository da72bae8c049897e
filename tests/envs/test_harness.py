import json
import random

import pytest

from k3rl import Environment, InputError, Message, Task, ToolCall, tool
from k3rl.chat import images_in, render
from k3rl.rollout import Ending, Episode
from k3rl_envs.harness import Harness, HarnessConfig
from playing import call, played, say
from scripted import CHAT, scripted_runner
from support import noise

TASK = Task("Reach 6.")


class Counter(Environment):
    @tool
    def add(self, state, amount: int) -> str:
        """Add to the total."""
        state.data["total"] = state.data.get("total", 0) + amount
        return f"total {state.data['total']}"

    def demonstrate(self, task, effort, rng):
        return [*[call("add", amount=1)] * 6, say("done")]

    async def score(self, state, reply):
        return float(state.data.get("total") == 6 and reply.content == "done")


def harness(**changes):
    fixed = {"system_prompts": [""], "tool_styles": ["plain"], "context": ["keep"], "memory": 0, "subagents": 0}
    return Harness(Counter(), HarnessConfig(**fixed | changes))


def texts(conversation):
    return [message.content for message in conversation.messages if message.content]


def tool_names(conversation):
    return [schema["function"]["name"] for schema in conversation.tools]


def test_a_group_shares_its_modules_groups_differ_and_the_reference_passes_in_each():
    environment, openings = Harness(Counter(), HarnessConfig(context_chars=300)), set()
    for group in range(40):
        turns = environment.demonstrate(TASK, "max", random.Random(group))
        first, second = (played(environment, TASK, turns, group) for _ in range(2))
        assert first == second and first.score == 1 and first.earlier
        openings.add(json.dumps([first.earlier[0].tools, texts(first.earlier[0])[0]]))
    assert len(openings) > 20


@pytest.mark.parametrize("style", ["prefixed", "dispatched"])
def test_tools_answer_only_to_the_names_that_were_offered(style):
    wrong = [call("add", amount=6), call("use", name="add", arguments="6"), say("done")]
    episode = played(harness(tool_styles=[style]), TASK, wrong)
    assert episode.score == 0 and texts(episode.conversation).count("error: no such tool") == 2


def test_truncation_keeps_the_opening_the_notes_and_whole_turns():
    turns = [call("remember", note="goal is 6"), *[call("add", amount=1)] * 6, say("done")]
    episode = played(harness(context=["truncate"], context_chars=400, memory=1), TASK, turns)
    last = episode.conversation
    assert episode.score == 1 and texts(last)[:2] == ["Your notes:\n- goal is 6", "Reach 6."]
    assert last.messages[2].role == "assistant" and "total 1" not in texts(last) and "total 6" in texts(last)


def test_a_full_context_is_summarised_by_the_policy():
    turns = [call("add", amount=2), call("add", amount=2), call("summarize", summary="at 4"), call("add", amount=2)]
    episode = played(harness(context=["summarize"], context_chars=150), TASK, [*turns, say("done")])
    assert episode.score == 1 and "Call summarize" in texts(episode.earlier[0])[-1]
    assert texts(episode.conversation) == ["Reach 6.", "Your summary of the work so far:\nat 4", "total 6", "done"]


def test_a_subagent_has_its_own_context_and_its_answer_does_not_end_the_episode():
    both = Message("assistant", tool_calls=(ToolCall("delegate", {"task": "Add 5."}), ToolCall("add", {"amount": 1})))
    episode = played(harness(subagents=1), TASK, [both, call("add", amount=5), say("added"), say("done")])
    _, sub = episode.earlier
    assert texts(sub)[1:] == ["Add 5.", "total 5", "added"] and tool_names(sub) == ["add"]
    assert texts(episode.conversation) == ["Reach 6.", "added", "total 6", "done"] and episode.score == 1
    endless = [call("delegate", task="Go."), *[call("add", amount=1)] * 2, say("done")]
    assert "ran out of turns" in texts(played(harness(subagents=1, subagent_turns=2), TASK, endless).conversation)[1]


def test_skills_are_listed_and_loaded_on_demand(tmp_path):
    with pytest.raises(InputError, match="holds no skill"):
        harness(skills_path=tmp_path)
    (tmp_path / "sums.md").write_bytes("# Adding up\r\nAdd 6 at once.".encode("utf-8-sig"))
    (tmp_path / "more").mkdir()
    (tmp_path / "more/SKILL.md").write_text("---\nname: more\ndescription: Going on\n---\nText.")
    turns = [call("load_skill", name="sums"), call("load_skill", name="../x"), say("done")]
    assert texts(played(harness(skills=1, skills_path=tmp_path), TASK, turns).conversation)[:4] == [
        "Skills:\n- more: Going on\n- sums: Adding up",
        "Reach 6.",
        "# Adding up\nAdd 6 at once.",
        "error: no such skill",
    ]


def test_each_sampled_token_has_loss_once_in_the_very_context_that_it_was_sampled_in():
    turns = [call("add", amount=1), call("delegate", task="Add."), call("add", amount=2), say("added")]
    turns += [call("summarize", summary="at 3"), call("add", amount=3), say("done")]
    replies, asked = iter(map(CHAT.reply, turns)), []

    def script(request):
        asked.append((list(request.tokens), reply := next(replies)))
        return reply

    environment = harness(subagents=1, context=["summarize"])
    scripted_runner(script, {"d": environment}).run([episode := Episode("d", TASK, "max")])
    segments, recorded = episode.trajectory.segments, []
    for segment in segments:
        mask = [False, *segment.loss_mask, False]
        edges = [n for n in range(len(mask) - 1) if mask[n] != mask[n + 1]]
        recorded += [(segment.tokens[:a], segment.tokens[a:b]) for a, b in zip(edges[::2], edges[1::2])]
    assert (episode.ending, episode.score, len(segments)) == (Ending.ANSWERED, 1, 4) and recorded == asked
    for segment, conversation in zip(segments, [*episode.earlier, episode.conversation]):  # and SFT agrees
        rendered = render(CHAT, conversation)
        assert rendered.tokens == segment.tokens
        assert rendered.loss_mask == segment.loss_mask
    assert Episode.from_json(json.loads(json.dumps(episode.to_json()))) == episode


def test_images_count_towards_the_context_and_the_tasks_own_reach_every_context_and_subagent():
    class Viewer(Counter):
        @tool
        def look(self, state, at: int):
            """Look."""
            return ["Here: ", noise(at)]

    fixed = harness(context=["truncate"], context_chars=2500, subagents=1).config
    turns = [*(call("look", at=n) for n in (1, 2, 3)), call("delegate", task="Look."), say("seen"), say("done")]
    episode = played(Harness(Viewer(), fixed), Task("What?", images=[noise(0)]), turns)
    seen = [images_in(context.messages) for context in (*episode.earlier, episode.conversation)]
    assert seen == [list(map(noise, seeds)) for seeds in ([0, 1, 2], [0, 3], [0], [0, 3])]
    assert episode.conversation.messages[2].parts == ["Here: ", noise(3)]
