"""Compare `tfbridge windows` with a TensorFlow loop, and `tfbridge rebalance` with Apache Beam.

It needs about 12 GB of temporary space. Contenders take turns, each in a fresh process.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence

from baselines import writers
from baselines.writers import REBALANCED_SHARDS, WINDOW_LENGTH
from generating.records import write_raw_tokens
from generating.tables import write_tenfold
from measuring.commands import clear_output, run_python, tfbridge_command
from measuring.machine import inside_scratch_folder, scaled
from measuring.processes import in_new_process
from measuring.rounds import interleaved, ratios, spread

import tfbridge

CORPUS_TOKENS = 500_000_000
LOOP_TOKENS = 25_600_000
REBALANCED_RECORDS = 2_000_000


def run(
    rounds: int = 5,
    only: Sequence[str] = ("help", "windows", "rebalance-tfrecord", "rebalance-csv"),
    scale: float = 1,
) -> None:
    count = scaled(REBALANCED_RECORDS, scale)
    for part in only:
        with inside_scratch_folder():
            if part == "help":
                times = [run_python(tfbridge_command("--help")).seconds for _ in range(rounds)]
                print(f"--help: {statistics.median(times):.2f} s")
            elif part == "windows":
                measure_windows(rounds, scale)
            elif part == "rebalance-tfrecord":
                measure_rebalance("tfrecord", write_token_records(count), count, rounds)
            else:
                measure_rebalance("csv", write_rows(count), count, rounds)


def compare(
    title: str, command: list[str], count: int, peer_rate: Callable[[], float], rounds: int
) -> None:
    """Print the rate of a command that writes `count` records, beside its peer's."""
    results = interleaved({"ours": lambda: run_python(command), "peer": peer_rate}, rounds)
    for finished in results["ours"]:
        if f"Wrote {count:,} records" not in finished.printed:
            raise SystemExit(f"expected {count} records: {finished.printed}")
    rates = [count / finished.seconds for finished in results["ours"]]
    memory = max(finished.private_mb for finished in results["ours"])
    print(
        f"{title}: {statistics.median(rates):,.0f} records/s against "
        f"{statistics.median(results['peer']):,.0f}, "
        f"{spread(ratios(rates, results['peer']), '.1f')} times, in {memory:.0f} MB"
    )


def measure_windows(rounds: int, scale: float) -> None:
    count = scaled(CORPUS_TOKENS // WINDOW_LENGTH, scale)
    loop_count = scaled(LOOP_TOKENS // WINDOW_LENGTH, scale)
    write_raw_tokens("corpus.bin", count * WINDOW_LENGTH)
    write_raw_tokens("part.bin", loop_count * WINDOW_LENGTH)

    def loop_rate() -> float:
        clear_output()
        return loop_count / in_new_process(writers.write_windows_with_tensorflow, "part.bin", "out")

    command = tfbridge_command("windows", "corpus.bin", "out", "--dtype", "uint16")
    compare("windows", command, count, loop_rate, rounds)


def write_token_records(count: int) -> str:
    write_raw_tokens("records.bin", count * WINDOW_LENGTH)
    (path,) = tfbridge.write_windows("records.bin", "in", num_output=1, dtype="uint16")["files"]
    return path


def write_rows(count: int) -> str:
    """Write a CSV in which every tenth row has a quoted field, and return its path."""
    with open("rows.csv", "w") as file:
        for i in range(count):
            note = f"item {i}"
            if i % 10 == 0:
                note = f'"{note}, with a comma"'
            file.write(f"{i},{i * 0.37:.2f},2024-01-{i % 28 + 1:02d},{note},{i * 7919 % 1000}\n")
    return "rows.csv"


def measure_rebalance(filetype: str, source: str, count: int, rounds: int) -> None:
    def command_for(path: str) -> list[str]:
        paths = ["--input-path", path, "--output-path", "out/x"]
        flags = ["--filetype", filetype, "--num-output-files", REBALANCED_SHARDS]
        return tfbridge_command("rebalance", *paths, *flags)

    def beam_rate() -> float:
        clear_output()
        return count / in_new_process(writers.rebalance_with_beam, filetype, source, "out/x")

    compare(f"rebalance {filetype}", command_for(source), count, beam_rate, rounds)
    write_tenfold(source, "tenfold")
    memory = run_python(command_for("tenfold")).private_mb
    print(f"  one file of ten times the data: {memory:.0f} MB")
