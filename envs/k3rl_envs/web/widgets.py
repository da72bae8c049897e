"""The parts of a generated site. Each has a brief, a reference solution and hidden checks.

`strict` adds edge cases. A check's inputs are seeded by the brief, so equal briefs make equal tasks. Every check
needs the page to change, so a static one passes none.
"""

import random
from typing import NamedTuple

from k3rl_envs.web.browser import Check

_WORDS = ["Maple", "Cedar", "Birch", "Aspen", "Willow", "Alder", "Hazel", "Rowan", "Larch", "Poplar", "Walnut", "Elder"]


class Widget(NamedTuple):
    brief: str
    html: str
    script: str  # `$` is document.querySelector
    checks: list[Check]


def counter(rng: random.Random, strict: bool) -> Widget:
    start, step, times = rng.randint(1, 99), rng.randint(2, 9), rng.randint(3, 5)
    brief = f"#count shows {start}. Each click on button #up adds {step}."
    html, top = f'<p id="count">{start}</p><button id="up">Up</button>', start + times * step - 1
    up = ["click", "#up"]

    def shows(value: int) -> list[object]:
        return ["see", "#count", [str(value)]]

    checks: list[Check] = [[shows(start), up, shows(start + step)], [up, up, shows(start + 2 * step)]]
    if not strict:
        script = f'let n = {start}; $("#up").onclick = () => $("#count").innerText = n += {step};'
        return Widget(brief, html, script, checks)
    script = f"""const show = n => $("#count").innerText = localStorage.count = Math.min(n, {top});
show(localStorage.count ?? {start});
$("#up").onclick = () => show(Number(localStorage.count) + {step});"""
    checks += [[*[up] * (times + 1), shows(top)], [up, ["reload"], up, shows(start + 2 * step)]]
    return Widget(f"{brief} It stops at {top}, and survives a reload.", html, script, checks)


def price(rng: random.Random, strict: bool) -> Widget:
    each, bulk, off = rng.randint(3, 99), rng.randint(10, 30), rng.randint(1, 2)
    brief = f"As a quantity is typed in input #qty, #total shows it times {each}."
    formula = f"n * {each}"
    if strict:
        brief += f' From {bulk} up, each costs {off} less. Anything but digits shows "invalid".'
        formula = f'/^\\d+$/.test(n) ? n * (n < {bulk} ? {each} : {each - off}) : "invalid"'
    a, b, c = random.Random(brief).sample(range(2, 10), 3)
    cases: list[list[tuple[object, object]]] = [[(a, a * each), (b, b * each)], [(c, c * each), (1, each)]]
    if strict:
        cases += [[(bulk - 1, (bulk - 1) * each), (bulk, bulk * (each - off))]]
        cases += [[(f"-{a}", "invalid"), (a, a * each), (f"{b}.5", "invalid")]]
    checks: list[Check] = [
        [step for typed, total in case for step in (["type", "#qty", str(typed)], ["see", "#total", [str(total)]])]
        for case in cases
    ]
    script = f'$("#qty").oninput = e => {{ const n = e.target.value; $("#total").innerText = {formula}; }};'
    return Widget(brief, '<input id="qty"><p id="total"></p>', script, checks)


def notes(rng: random.Random, strict: bool) -> Widget:
    first = rng.random() < 0.5
    brief = f"Button #add moves the text of input #note to a new li at the {'top' if first else 'end'} of #notes."
    skip = keys = ""
    if strict:
        brief += " So does the Enter key. Blank and repeated notes are ignored, and markup stays text."
        skip = 'if (!text || [...$("#notes").children].some(li => li.textContent == text)) return;\n  '
        keys = '\n$("#note").onkeydown = e => { if (e.key == "Enter") $("#add").click(); };'
    script = f"""$("#add").onclick = () => {{
  const text = $("#note").value.trim();
  $("#note").value = "";
  {skip}const li = document.createElement("li");
  li.textContent = text;
  $("#notes").{"prepend" if first else "append"}(li);
}};{keys}"""
    a, b = random.Random(brief).sample(_WORDS, 2)

    def add(*texts: str) -> Check:
        return [step for text in texts for step in (["type", "#note", text], ["click", "#add"])]

    def shows(*texts: str) -> Check:
        return [["see", "#notes li", list(texts[::-1] if first else texts)]]

    checks: list[Check] = [[*shows(), *add(a), ["click", "#add"], *shows(a)], add(b, a) + shows(b, a)]
    if strict:
        checks += [[*add(a, " ", a, b), *shows(a, b), ["see", "#notes li:nth-of-type(2)", [a if first else b]]]]
        checks += [[["type", "#note", f"<b>{b}\r"], *shows(f"<b>{b}")]]
    return Widget(brief, '<input id="note"><button id="add">Add</button><ul id="notes"></ul>', script, checks)


def search(rng: random.Random, strict: bool) -> Widget:
    items = rng.sample(_WORDS, 5)
    brief = f"#trees has an li for each of {', '.join(items)}. Only those that contain what is typed in input #find "
    brief += "show, whatever the case." + ' #found then says how many, as in "2 of 5".' * strict
    script = """$("#find").oninput = e => {
  const all = [...$("#trees").children];
  for (const li of all) li.hidden = !li.textContent.toLowerCase().includes(e.target.value.toLowerCase());
"""
    script += '  $("#found").innerText = `${all.filter(li => !li.hidden).length} of 5`;\n' * strict + "};"
    a, b = random.Random(brief).sample(items, 2)

    def find(query: str) -> Check:
        found = [item for item in items if query.lower() in item.lower()]
        tally: Check = [["see", "#found", [f"{len(found)} of 5"]]]
        return [["type", "#find", query], ["see", "#trees li", found], *tally * strict]

    checks: list[Check] = [[["see", "#trees li", items], *find(a[1:4])], find("zz") + find(b[:3].upper())]
    html = f'<input id="find"><ul id="trees">{"".join(f"<li>{item}</li>" for item in items)}</ul>'
    return Widget(brief, html + '<p id="found"></p>' * strict, script, checks)


def slides(rng: random.Random, strict: bool) -> Widget:
    items, wraps = rng.sample(_WORDS, 3), rng.random() < 0.5
    brief = f"#slide shows one of {', '.join(items)}, at first {items[0]}. Buttons #next and #back move through them."
    brief += (" They wrap around at the ends." if wraps else " They stop at the ends.") * strict
    moved = "(at + by + 3) % 3" if wraps else "Math.max(0, Math.min(2, at + by))"
    script = f"""let at = 0;
const move = by => $("#slide").innerText = {items}[at = {moved}];
$("#next").onclick = () => move(1);
$("#back").onclick = () => move(-1);"""

    def walk(*moves: int) -> Check:
        steps: Check = [["see", "#slide", items[:1]]]
        at = 0
        for by in moves:
            at = (at + by) % 3 if wraps else max(0, min(2, at + by))
            steps += [["click", "#next" if by > 0 else "#back"], ["see", "#slide", [items[at]]]]
        return steps

    html = f'<p id="slide">{items[0]}</p><button id="back">Back</button><button id="next">Next</button>'
    return Widget(brief, html, script, [walk(1, 1), walk(1, -1), *[walk(-1, 1), walk(1, 1, 1, -1)] * strict])


WIDGETS = [counter, price, notes, search, slides]  # the shortest first
