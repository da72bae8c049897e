"""k3rl as a user has it: built into a wheel, and installed with only the packages that it declares."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
#: The checkout must not be on the path, and a developer's MLflow server must not get the tests' runs.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW_", "PYTHONPATH"))}


class Installed(NamedTuple):
    command: Path
    packages: Path


def _needed(requirements, extra, found):
    """Adds the distributions that pip would install to `found`, by name and extra."""
    for requirement in map(Requirement, requirements or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            for wanted in "", *requirement.extras:
                if (key := (canonicalize_name(requirement.name), wanted)) not in found:
                    found[key] = metadata.distribution(requirement.name)
                    _needed(found[key].requires, wanted, found)
    return found


def install(folder):
    """The dependencies are links into this environment, so nothing is downloaded."""
    quiet = {"check": True, "env": ENVIRONMENT, "stdout": subprocess.DEVNULL}
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, **quiet)
    venv.create(prefix := folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install"]
    subprocess.run([*pip, "--no-deps", "--no-index", "--no-compile", *folder.glob("*.whl")], **quiet)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (k3rl,) = metadata.distributions(path=[str(packages)])
    for needed in _needed(k3rl.requires, "", {}).values():
        for name in {line.partition(",")[0].partition("/")[0] for line in needed.read_text("RECORD").splitlines()}:
            if name != "__pycache__" and not (packages / name).exists():
                (packages / name).symlink_to(needed.locate_file(name))
    return Installed(prefix / "bin/k3rl", packages)
