"""What parked sandboxes cost the host. Each has run Python, and in a microVM keeps a background process.

python benchmarks/parked.py [--backend qemu] [--count 200]
"""

import argparse
import asyncio
import json
import sys
import tempfile
from pathlib import Path

import psutil

from k3rl_sandbox import Sandbox, SandboxConfig, Sandboxes
from k3rl_sandbox.pool import Pool


def memory_mib() -> float:
    """This process's own, and that of guests, which would be in files that it holds open."""
    guests = [file for file in Path("/proc/self/fd").iterdir() if file.exists() and "memfd" in str(file.readlink())]
    return (psutil.Process().memory_info().rss + sum(512 * file.stat().st_blocks for file in guests)) / 2**20


async def measure(config: SandboxConfig, count: int, folder: Path) -> dict[str, float]:
    sandboxes = Sandboxes(config, (pool := Pool(awake=2, park_after=1)).call)
    together = asyncio.Semaphore(2)

    async def use(number: int) -> Sandbox:
        async with together:
            box = await sandboxes.start()
            await box.run(f"sleep 9999 & python3 -c 'print({number})' > mine")
            return box

    await (await use(0)).close()
    before = memory_mib()
    boxes = await asyncio.gather(*map(use, range(count)))
    await asyncio.sleep(3)
    disk = [sum(512 * file.lstat().st_blocks for file in own.rglob("*")) / 2**20 for own in folder.glob("*/*/")]
    figures = {
        "parked": len(disk),
        "processes": len(psutil.Process().children(recursive=True)),
        "added_memory_mib": round(memory_mib() - before, 1),
        "largest_disk_mib": round(max(disk), 2),
    }
    for number in range(0, count, 20):
        if await boxes[number].read("mine") != f"{number}\n".encode():
            sys.exit(f"Sandbox {number} lost its file.")
    await pool.close()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="qemu")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        (folder := Path(tempfile.tempdir)).chmod(0o755)
        print(json.dumps(asyncio.run(measure(SandboxConfig(backend=options.backend), options.count, folder))))


if __name__ == "__main__":
    main()
