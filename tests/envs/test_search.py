import json
import re

import pytest

from k3rl import InputError
from k3rl_envs.registry import load_environment
from k3rl_envs.search import Search
from playing import call, played, reference, say, some_tasks

levels = pytest.mark.parametrize("difficulty", [1, 2, 3, 5])
NAME = r"[A-Z][a-z]{6}(?: [A-Z][a-z]+)?"
PARAPHRASES = {
    "mentor": "{a} is mentored by {b}",
    "employer": "{a} works for {b}",
    "birthplace": "{a} was born in {b}",
    "founder": "{b} founded {a}",
    "supplier": "{a} gets its supplies from {b}",
    "home town": "{a} is based in {b}",
    "mayor": "{b} governs {a} as mayor",
    "sponsor": "{b} sponsors {a}",
    "port": "{a} ships its goods through the port at {b}",
}


def results(episode):
    return [message.content for message in episode.conversation.messages if message.role == "tool"]


def parse(question):
    *nouns, subject = re.sub(r"^Wh\w+ is |\?$|the ", "", question).split(" of ")
    return subject, nouns[::-1]


@levels
def test_the_reference_scores_1_and_uses_only_names_and_ids_that_it_has_seen(difficulty):
    environment = Search(difficulty)
    for task in some_tasks(environment, 6):
        episode, seen = played(environment, task, reference(environment, task)), ""
        assert episode.score == 1
        for message in episode.conversation.messages[:-1]:
            for used in message.tool_calls:
                assert used.arguments.get("query", f"[{used.arguments.get('id')}]") in seen
            seen += message.content
        assert task.data["answers"][0] in results(episode)[-1]


@levels
def test_the_pages_give_one_answer_and_no_shorter_chain_of_them_reaches_it(difficulty):
    for task in some_tasks(Search(difficulty), 4):
        subject, nouns = parse(task.prompt)
        name, sentences = subject, [s for _, text in task.data["pages"] for s in text[:-1].split(". ")]
        for noun in nouns:
            forms = f"The {noun} of {{a}} is {{b}}", f"{{b}} is the {noun} of {{a}}", PARAPHRASES[noun]
            patterns = [re.compile(form.format(a=name, b=f"({NAME})")) for form in forms]
            (name,) = [m[1] for s in sentences if name in s for pattern in patterns if (m := pattern.fullmatch(s))]
        assert [name] == task.data["answers"] and len(nouns) == difficulty + 1
        pages, known = [set(re.findall(NAME, text)) for _, text in task.data["pages"]], {subject}
        for title, names in zip(task.data["pages"], pages):
            names.add(title[0])
        for _ in nouns:
            assert name not in known
            known = set().union(*(names for names in pages if names & known))
        assert name in known


def test_distractors_and_news_items_come_with_difficulty():
    easy, hard = (str(some_tasks(Search(level), 1)[0].data["pages"]) for level in (1, 3))
    assert all(word in hard and word not in easy for word in ("wrongly", "Until", "Gazette"))


def test_only_one_right_final_answer_counts():
    (task,) = some_tasks(environment := Search(), 1)
    answer, before = task.data["answers"][0], task.data["trail"][-1][0]
    right = [answer, f"Not {before}.\n**Answer:** {answer.upper()}.", f"So the answer is \\boxed{{{answer}}}"]
    wrong = ["", task.prompt, before, f"Answer: {answer} or {before}", f"Answer: {answer}\n{before}", f"not {answer}"]
    wrong += [f"Answer: {answer}\nAnswer: {before}", ", ".join(title for title, _ in task.data["pages"])]
    assert [played(environment, task, [say(text)]).score for text in right + wrong] == [1] * 3 + [0] * 8


def test_a_query_is_never_syntax():
    (task,) = some_tasks(environment := Search(), 1)
    name = task.data["trail"][0][0]
    noisy = [f'"{name}', f"{name}* ^ -(", f"NEAR({name}", f"title:{name}", f"NOT {name}", f"{name}\0'; --", f"_ {name}"]
    odd = [call("search", query=query) for query in ("", "*", "qq " * 9999, " ".join(f"q{n}" for n in range(9999)))]
    odd += [call("search", query="a", skip=10**30), call("open", id=0), call("open", id=10**30)]
    turns = [*(call("search", query=query) for query in noisy), *odd, call("open", id=1, part=2)]
    found = results(played(environment, task, turns))
    assert all(f"] {name}:" in result for result in found[:7])
    assert found[7:11] == ["no results"] * 4 and [result[:6] for result in found[11:]] == ["error:"] * 4


def own(tmp_path, questions, corpus='title,text\nZürich,"Trams run here. ' + "Far. " * 900 + 'End"\nBern,Bears\n'):
    (tmp_path / "pages.csv").write_text(corpus, encoding="utf-8-sig")
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    options = {"corpus_path": str(tmp_path / "pages.csv"), "questions_path": str(tmp_path / "questions.jsonl")}
    return load_environment("search", options=options)


def test_a_users_corpus_is_searched_and_their_questions_are_split(tmp_path):
    questions = [{"question": f"Where is stop {n}?", "answer": "Zürich", "aliases": ["ZH"]} for n in range(16)]
    environment = own(tmp_path, [*questions, {"question": "where is  stop 3", "answer": "Zurich"}])
    train, held_out = (some_tasks(environment, 99, split) for split in ("train", "eval"))
    assert (len(train), len(held_out)) == (14, 2) and len({task.prompt for task in train + held_out}) == 16
    turns = [call("search", query="zurich tram"), call("open", id=1), call("open", id=1, part=2), say("Answer: zh")]
    hits, first, second = results(episode := played(environment, train[0], turns))
    assert hits.startswith("[1] Zürich: Trams") and "Bern" not in hits and episode.score == 1
    assert first.endswith("[part 1 of 2]") and second.endswith("End\n[part 2 of 2]")


@pytest.mark.parametrize(
    ("answer", "same", "other"),
    [("-5", "(-5)", "5"), ("1.5", "1.5.", "1 5"), ("1,000", "1000", "1"), ("C#", "c#", "C"), ("The Who", "who", "the")],
)
def test_punctuation_that_changes_an_answer_counts(tmp_path, answer, same, other):
    (task,) = some_tasks(environment := own(tmp_path, [{"question": q, "answer": answer} for q in "xy"]), 1)
    assert [played(environment, task, [say(text)]).score for text in (same, other)] == [1, 0]


@pytest.mark.parametrize(
    ("row", "corpus", "message"),
    [
        ({"answer": "?"}, "title,text\na,b", "questions.jsonl, line 2: .* no words"),
        ({"aliases": "b"}, "title,text\na,b", "line 2: 'aliases' must be"),
        ({"question": "X?"}, "title,text\na,b", "two questions"),
        ({}, "title,body\na,b", "pages.csv: .* title and text"),
        ({}, "title,text\n", "pages.csv has no rows"),
    ],
)
def test_bad_files_are_reported_before_any_episode(tmp_path, row, corpus, message):
    environment = own(tmp_path, [{"question": "x", "answer": "a"}, {"question": "y", "answer": "a"} | row], corpus)
    with pytest.raises(InputError, match=message):
        environment.tasks("train", 0)


def test_a_corpus_needs_questions():
    with pytest.raises(InputError, match="both"):
        load_environment("search", options={"corpus_path": "pages.csv"})
