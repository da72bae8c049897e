"""math-verify in a process of its own, because only killing it can stop a huge computation."""

import json
import logging
import resource
import sys

from k3rl_envs.verifiers.helper import Helper

TIMEOUT_SECONDS = 5
_helper = Helper(__name__, "math-verify could not start. Install it again with `pip install math-verify`.")


def symbolic_equal(given: str, gold: str) -> bool:
    return _helper.ask([given, gold], TIMEOUT_SECONDS) == "True"


def _serve() -> None:
    from math_verify import LatexExtractionConfig, parse, verify

    def read(text: str) -> list[object]:
        return parse(f"\\boxed{{{text.strip('$')}}}", [LatexExtractionConfig()], parsing_timeout=None)

    logging.disable()
    read("x+1")
    print("ready", flush=True)
    for line in sys.stdin:
        # If the parent dies in the middle of a huge computation, the kernel ends it.
        used = resource.getrusage(resource.RUSAGE_SELF)
        deadline = int(used.ru_utime + used.ru_stime) + 2 * TIMEOUT_SECONDS
        resource.setrlimit(resource.RLIMIT_CPU, (deadline, resource.getrlimit(resource.RLIMIT_CPU)[1]))
        given, gold = json.loads(line)
        print(bool(verify(read(gold), read(given), timeout_seconds=None)), flush=True)


if __name__ == "__main__":
    _serve()
