"""Times the Python SDK against the daemon that TORPOR_URL and TORPOR_API_KEY name, or else the local one.

PYTHONPATH=python python3 bench/python_sdk.py
    [--rounds 30] [--output-mb 100] [--file-mb 100] [--files 1000] [--forks 100]
"""

import argparse
import filecmp
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from torpor import Client, Sandbox

MB = 1_000_000


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def latency(name: str, secs: list[float]) -> None:
    print(f"{name:<24}{statistics.median(secs) * 1000:9.1f} ms median, {max(secs) * 1000:.1f} at most")


def rate(name: str, amount: float, unit: str, work: Callable[[], object]) -> None:
    cpu = time.process_time()
    secs = timed(work)
    print(f"{name:<24}{amount / secs:9.1f} {unit}/s, {secs:.2f} s, {time.process_time() - cpu:.2f} s of client CPU")


def lifecycle(client: Client, sandbox: Sandbox, rounds: int) -> None:
    creates = []
    for _ in range(rounds):
        began = time.perf_counter()
        with client.create():
            creates.append(time.perf_counter() - began)
    latency("create", creates)
    cycles = [(timed(sandbox.pause), timed(sandbox.resume)) for _ in range(rounds)]
    latency("pause", [pause for pause, _ in cycles])
    latency("resume", [resume for _, resume in cycles])
    latency("get", [timed(sandbox.refresh) for _ in range(rounds)])
    latency("exec true", [timed(partial(sandbox.exec, ["true"], check=True)) for _ in range(rounds)])


def bulk(sandbox: Sandbox, scratch: Path, output_mb: int, file_mb: int) -> None:
    def output() -> None:
        assert len(sandbox.exec(f"head -c {output_mb * MB} /dev/zero").stdout) == output_mb * MB

    rate("output", output_mb, "MB", output)
    (scratch / "large").write_bytes(os.urandom(file_mb * MB))
    rate("upload a file", file_mb, "MB", partial(sandbox.upload, scratch / "large", "large"))
    rate("download a file", file_mb, "MB", partial(sandbox.download, "large", scratch / "back"))
    assert filecmp.cmp(scratch / "large", scratch / "back", shallow=False)


def small_files(sandbox: Sandbox, scratch: Path, count: int) -> None:
    contents = {f"{n}.txt": os.urandom(1000) for n in range(count)}
    (scratch / "tree").mkdir()
    for name, content in contents.items():
        (scratch / "tree" / name).write_bytes(content)
    rate("write files singly", count, "files", lambda: [sandbox.files.write(*each) for each in contents.items()])
    rate("read files singly", count, "files", lambda: [sandbox.files.read_bytes(name) for name in contents])
    rate("upload a directory", count, "files", partial(sandbox.upload, scratch / "tree", "tree"))
    rate("download a directory", count, "files", partial(sandbox.download, "tree", scratch / "copy"))
    assert {path.name: path.read_bytes() for path in (scratch / "copy").iterdir()} == contents


def image(client: Client, scratch: Path) -> None:
    archive = scratch / "image.tar"
    subprocess.run(["tar", "-cf", archive, "-C", scratch, "large", "tree"], check=True)
    name = f"bench-{os.getpid()}"
    rate(
        "import those as an image",
        archive.stat().st_size / MB,
        "MB",
        partial(client.images.import_, name, archive=archive),
    )
    client.images.delete(name)


def forks(client: Client, count: int) -> None:
    made: list[Sandbox] = []
    with client.create() as source:
        rate("fork", count, "forks", lambda: made.extend(source.fork(count)))
    for fork in made:
        fork.delete()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {
        "--rounds": 30,
        "--output-mb": 100,
        "--file-mb": 100,
        "--files": 1000,
        "--forks": 100,
    }.items():
        parser.add_argument(flag, type=int, default=default)
    sizes = parser.parse_args()
    with Client() as client, client.create() as sandbox, TemporaryDirectory() as scratch:
        print(f"httpx {httpx.__version__}, {client.health().accel}")
        lifecycle(client, sandbox, sizes.rounds)
        bulk(sandbox, Path(scratch), sizes.output_mb, sizes.file_mb)
        small_files(sandbox, Path(scratch), sizes.files)
        image(client, Path(scratch))
        forks(client, sizes.forks)


if __name__ == "__main__":
    main()
