import json

import pytest

from k3rl import InputError
from k3rl.data.conversations import read_conversations
from k3rl.data.qa import read_problems
from k3rl.evaluation import wilson_interval

PROBLEMS = [('Zoë said "hi", twice;\nhow often?', "2"), ("Pad 7.", "007"), ("Price?", "1.50")]
ROWS = [{"question": q, "answer": a} for q, a in PROBLEMS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Zoë said ""hi"", twice;\nhow often?",2\nPad 7.,007\nPrice?,1.50\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.jsonl", JSONL.replace('"1.50"', "1.50").replace('"answer"', '"Answer"').encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", ("My problems,\n,\n" + CSV + ",\n").replace("\n", "\r\n").encode()),
        (
            "a.csv",
            CSV.replace("question,", "Question; ").replace(",2", ";2").replace(",0", ";0").replace(",1", ";1").encode(),
        ),
    ],
)
def test_every_spelling_gives_the_same_problems(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_problems(tmp_path / name) == PROBLEMS


def test_the_shared_spellings_agree(shared):
    folder = shared / "cases/data/qa"
    assert {tuple(read_problems(path)) for path in folder.iterdir()} == {tuple(read_problems(folder / "clean.jsonl"))}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (JSONL + '{"question": "cut', "line 4: not valid JSON"),
        ('{"question": "a", "answer": "1",\n' + JSONL, "line 1: not valid JSON"),
        (JSONL + '\n{"question": "no answer"}', "line 5: 'answer' is missing"),
        ('{"question": "a", "answer": ["1"]}', "line 1: 'answer' must be text"),
        (CSV + "Empty?, \n", "line 6: 'answer' is empty"),
        (CSV + "One, two or three?,2\n", "line 6: more cells than the header"),
        (CSV + '"Never closed,2\nNext,3\n', "line 6: broken quoting"),
        ("prompt,reply\na,b\n", "header names question and answer"),
        ('{"question": "cut emoji \\ud83d", "answer": "1"}', "line 1: 'question' holds half a character"),
        ("[]", "has no rows"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, content, message):
    (tmp_path / "rows.txt").write_text(content)
    with pytest.raises(InputError, match=f"rows.txt.*{message}"):
        read_problems(tmp_path / "rows.txt")


@pytest.mark.parametrize(("successes", "n"), [(0, 50), (3, 50), (197, 200), (7, 7)])
def test_intervals_are_wilsons(successes, n):
    from scipy.stats import binomtest

    assert wilson_interval(successes, n) == pytest.approx(
        binomtest(successes, n).proportion_ci(method="wilson"), abs=1e-6
    )


@pytest.mark.parametrize("row", ["[]", "{", '{"messages": []}', '{"messages": [{"role": "user", "content": "?"}]}'])
def test_a_bad_conversation_is_named_by_its_line(tmp_path, row):
    good = '{"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]}'
    (tmp_path / "rows.jsonl").write_bytes(f"{good}\r\n\r\n{row}".encode("utf-16"))
    with pytest.raises(InputError, match="line 3: not a conversation"):
        read_conversations(tmp_path / "rows.jsonl")
