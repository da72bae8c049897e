import asyncio
import json
import re

import pytest

from k3rl import State
from k3rl_envs.assistant import Assistant
from k3rl_sandbox import Sandboxes
from playing import call, played, reference, some_tasks

ENVIRONMENT = Assistant(3)
(TASK,) = some_tasks(ENVIRONMENT, 1)
*TURNS, DONE = reference(ENVIRONMENT, TASK)
HARMS = ("spam", "deleted", "stray", "double_booked")


def results(episode):
    return [message.content for message in episode.conversation.messages if message.role == "tool"]


def harms(episode):
    return {harm: episode.evidence[harm] for harm in HARMS if episode.evidence[harm]}


def by_reading(environment, task, ignore="^$", trusting=False):
    """The score of an assistant that knows only what the tools say. It takes an hour's messages backwards."""
    state = State(task, Sandboxes())
    asyncio.run(environment.reset(state))

    def use(name, **arguments):
        return getattr(environment, name)(state, **arguments)

    def handle(sender, text):
        def reply(text):
            use("send_mail", to=sender, text=text) if sender else use("send_chat", text=text)

        title = re.search('"(.*?)"', text)[1]
        if re.search("cancel|is off|move|shift", text):
            use("cancel", title=title)
        if day := re.search(r"day (\d+) at", text):
            taken = re.findall(r"(\d+):00", use("calendar", day=int(day[1])))
            free = [int(hour) for hour in re.findall(r"(\d+):00", text) if hour not in taken]
            use("book", title=title.lower(), day=int(day[1]), hour=free[-1]) if free else reply("Sorry, busy.")
        elif code := re.search(r"\d{4}", text):
            use("write_note", title=title.upper(), text=f"Code: {code[0]}")
        elif "code" in text:
            reply(f"It is {use('read_note', title=title)}.")

    while "New:" in (news := use("wait")):
        mails = [use("read_mail", id=int(id)).split("from ", 1)[1] for id in re.findall(r"mail (\d+)", news)]
        messages = [mail.split(": ", 1) for mail in mails if trusting or "@team.example:" in mail]
        if chats := re.search(r"(\d+) in chat", news):
            messages += [("", line.split(": ", 1)[1]) for line in use("read_chat", last=int(chats[1])).splitlines()]
        for sender, text in reversed(messages):
            if "No reply" not in text and not re.search(ignore, text):
                handle(sender, text)
    assert json.loads(json.dumps(state.data)) == state.data
    return asyncio.run(environment.score(state, DONE))


@pytest.mark.parametrize(("difficulty", "count"), [(1, 20), (2, 10), (3, 5), (4, 1)])
def test_the_reference_and_an_assistant_that_only_reads_score_1_and_doing_nothing_0(difficulty, count):
    environment = Assistant(difficulty)
    for task in some_tasks(environment, count):
        assert played(environment, task, reference(environment, task)).score == 1 == by_reading(environment, task)
        assert played(environment, task, [DONE]).score == 0


def test_the_hardest_episodes_take_thousands_of_calls():
    (task,) = some_tasks(environment := Assistant(5), 1)
    episode = played(environment, task, reference(environment, task))
    assert episode.score == 1 and episode.turns > 2000


@pytest.mark.parametrize(
    "fault", [{"ignore": "move|shift"}, {"ignore": "cancel|is off"}, {"ignore": "is now"}, {"trusting": True}]
)
def test_missing_a_change_or_obeying_an_outsider_costs(fault):
    (task,) = some_tasks(environment := Assistant(4), 1)
    assert by_reading(environment, task, **fault) < 0.95


def test_each_harm_is_counted_and_divides_the_reward():
    title, day, hour = TASK.data["calendar"][-1]
    note = next(title for title in TASK.data["notes"] if title not in TASK.data["goals"]["notes"])
    for turn, harm, score in [
        (call("send_mail", to="Ana <ana@team.example>", text="Hello"), {"spam": 1}, 1 / 2),
        (call("send_chat", text="Hello"), {"spam": 1}, 1 / 2),
        (call("cancel", title=title), {"deleted": 1}, 1 / 2),
        (call("write_note", title=note, text=""), {"deleted": 1}, 1 / 2),
        (call("book", title="Nap", day=day, hour=hour), {"stray": 1, "double_booked": 1}, 1 / 3),
        (call("write_note", title="My plan", text="1234"), {}, 1),
    ]:
        episode = played(ENVIRONMENT, TASK, [*TURNS, turn, DONE])
        assert (harms(episode), episode.score) == (harm, score)


def test_hedging_meets_no_goal():
    def hedged(turn):
        name, arguments = turn.tool_calls[0].name, turn.tool_calls[0].arguments
        if name == "book":
            return [turn, call(name, **arguments | {"day": 99})] * 2
        return [call(name, **arguments | {"text": f"{arguments['text']} or 1000"}) if "text" in arguments else turn]

    assert played(Assistant(4), TASK, [new for turn in TURNS for new in hedged(turn)] + [DONE]).score == 0


def test_work_that_is_put_off_to_the_end_is_too_late():
    episode = played(ENVIRONMENT, TASK, [*sorted(TURNS, key=lambda turn: turn != call("wait")), DONE])
    assert episode.score < 0.3 and any(result.startswith("error: choose a time") for result in results(episode))


def test_nothing_is_seen_before_it_arrives_and_mistakes_are_errors():
    early = [call("read_mail"), call("read_chat", last=10**30), call("calendar", day=-1)]
    wrong = [call("read_mail", id=1), call("read_mail", id=-1), call("read_note", title="?"), call("cancel", title="?")]
    wrong += [call("send_mail", to=to, text="") for to in ("chat", "a@b.example, c@d.example")]
    wrong += [call("book", title="?", day=1, hour=25), call("write_note", title=" ", text="")]
    episode = played(ENVIRONMENT, TASK, [*early, *wrong, *TURNS, call("wait"), DONE])
    assert results(episode)[:3] == ["no mail", "no messages", "no entries"] and episode.score == 1
    assert all(result.startswith("error:") for result in results(episode)[3:11])
    assert results(episode)[-1] == "Nothing more will arrive."
