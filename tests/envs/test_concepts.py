"""The concept graph, and questions from it."""

import asyncio
import json
import random
import re
from types import SimpleNamespace

import pytest

from k3rl.errors import InputError, RunError
from k3rl_envs.concepts.corpus import Corpus
from k3rl_envs.concepts.duplicates import Duplicates
from k3rl_envs.concepts.graph import Concept, grow
from k3rl_envs.concepts.questions import write_questions
from k3rl_envs.judge.agent import Agent
from k3rl_envs.judge.models import ModelConfig

TEXTS = {
    "pumps.md": "Pumps move water. The gear pump has 14 teeth, and a seal of rubber.",
    "more/valves.txt": "Valves stop water. The gate valve opens in 9 turns, and its seal is of brass.",
    ".git/notes.txt": "Hidden.",
    "picture.png": "Not text.",
}


@pytest.fixture
def corpus(tmp_path):
    for name, text in TEXTS.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return Corpus(tmp_path)


def agent(answer):
    """One whose model says `answer(data)`."""

    def complete(messages, seed):
        _, data, *_, form = messages[-1].content.split("\n")
        return json.dumps({"ticket": re.search(r'"ticket": "(\w+)"', form)[1]} | answer(json.loads(data)))

    made = Agent(ModelConfig(model="writer", concurrency=1, retries=0))
    made.model = SimpleNamespace(complete=complete)
    return made


def test_documents_are_cut_and_searched_as_plain_words(corpus, tmp_path):
    assert [passage.source for passage in corpus.passages] == ["more/valves.txt", "pumps.md"]
    assert [passage.source for passage in corpus.search('"GEARS" NOT (x*', 5)] == ["pumps.md"]
    assert corpus.search('"', 5) == []
    text = " ".join(f"w{n}" for n in range(1000))
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"text": text}))
    passages = [passage.text for passage in Corpus(rows).passages]
    assert " ".join(passages) == text and max(map(len, passages)) <= 1200


def test_bad_documents_are_named(tmp_path):
    for path, message in (tmp_path, "has no text"), (tmp_path / "gone", "No such file"):
        with pytest.raises(InputError, match=message):
            Corpus(path)
    (tmp_path / "old.txt").write_bytes(b"caf\xe9")
    with pytest.raises(InputError, match=r"old\.txt, line 1: not UTF-8"):
        Corpus(tmp_path)


def test_the_graph_shares_concepts_and_has_no_cycles_or_inventions(corpus):
    finer = {
        None: ["Pumps", "Valves", "Dragons"],
        "Pumps": ["gear pump", "Seal", "Valves"],
        "Valves": ["seal", "Valves"],
        "Seal": ["pumps", "rubber"],
        "gear pump": "garbled",
    }
    graph = asyncio.run(grow(agent(lambda data: {"concepts": finer[data["concept"]]}), corpus, 3, 4, random.Random(0)))
    assert {concept.name: (concept.depth, concept.parents) for concept in graph} == {
        "Pumps": (1, []),
        "Valves": (1, []),
        "gear pump": (2, ["Pumps"]),
        "Seal": (2, ["Pumps", "Valves"]),
        "rubber": (3, ["Seal"]),
    }
    with pytest.raises(RunError, match="could not be read"):
        asyncio.run(grow(agent(lambda data: {}), corpus, 3, 4, random.Random(0)))


def test_only_new_grounded_questions_are_kept(corpus):
    teeth, asked = "The gear pump has 14 teeth", "How many teeth does the gear pump have?"
    script = iter(
        [
            (asked, 14, teeth),
            (asked.upper(), 14, teeth),
            ("How many teeth does the gear pump have in all?", 14, teeth),
            ("How heavy is the gear pump?", 3, "The gear pump weighs 3 kg"),
            ("How many of its 14 teeth has the pump?", 14, teeth),
            ("Which sign opens a group in LaTeX?", "a{b", teeth),
            ("", 14, teeth),
            ("What is the gear pump's seal made of?", "rubber", "a seal of rubber"),
        ]
    )

    def answer(data):
        assert data["passages"] == [TEXTS["pumps.md"]]
        return dict(zip(("question", "answer", "evidence"), next(script)))

    rows, counts = asyncio.run(write_questions(agent(answer), corpus, [Concept("gear", 1)], 2, random.Random(0)))
    assert [(row["answer"], row["source"]) for row in rows] == [("14", "pumps.md"), ("rubber", "pumps.md")]
    refused = "duplicate", "near_duplicate", "ungrounded", "given_away", "unverifiable", "failed"
    assert counts == {"asked": 8, "written": 2} | dict.fromkeys(refused, 1)


def test_a_question_with_other_numbers_and_another_answer_is_new():
    seen = Duplicates()
    assert seen.add("How many teeth do 3 gear pumps have together?", "42") is None
    assert seen.add("How many teeth do 5 gear pumps have together?", "70") is None
    assert seen.add("How many teeth do 5 gear pumps have, together", "71") == "near_duplicate"
    assert seen.add("In which year of the century was the mill built?", "42") is None
