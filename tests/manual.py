"""The manual's pages, and the examples on them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {str(p.relative_to(ROOT)): p.read_text() for p in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, *languages):
    return [code for language, code in _FENCED.findall(PAGES[page]) if language in languages]


def prose(page):
    return _FENCED.sub("", PAGES[page])


def commands(page):
    """The arguments of each `k3rl` command in a fenced or indented block, in the page's order."""
    indented = re.findall(r"^ {4}(k3rl .*)", prose(page), re.MULTILINE)
    lines = "\n".join([*blocks(page, "", "sh", "bash"), *indented]).replace("\\\n", " ")
    found = re.findall(r"(?:^|&& )(?:\.venv/bin/)?k3rl (.*)", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]
