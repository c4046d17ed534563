"""Time every feature through every interface, against its peers: `make bench`.

Each measurement has a new process and a new directory, so that its peak memory is independent.
"""

import argparse
import importlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from speed.rows import list_rows, select_smallest_inputs
from speed.timing import QUICK_VARIABLE, get_peak_memory

ROOT = Path(__file__).absolute().parents[1]
TORCHFORCE_PYTHON = ROOT / ".envs/torchforce/bin/python"
# Peers retain freed memory, which avoids torch's page faults. cgplugin runs without this setting.
PEER_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_MMAP_THRESHOLD_": "2000000000"}
PACKAGES = ("cgplugin", "torch", "numba", "openmm", "schnetpack", "torchmd-net", "tblite")


def measure_in_process(name, *arguments):
    warnings.simplefilter("ignore")
    logging.disable()
    module, function = name.split(".")
    seconds = getattr(importlib.import_module(f"speed.{module}"), function)(*arguments)
    Path("result.json").write_text(json.dumps({"seconds": seconds, "peak_gb": get_peak_memory()}))


@cache
def measure(call, python=sys.executable, is_quick=False):
    environment = os.environ | (PEER_ENVIRONMENT if call[0].startswith("peers.") else {})
    environment |= {QUICK_VARIABLE: "1"} if is_quick else {}
    with tempfile.TemporaryDirectory() as directory:
        command_line = [python, Path(__file__).absolute(), "--measure", json.dumps(call)]
        process = subprocess.run(
            command_line, cwd=directory, env=environment, capture_output=True, text=True
        )
        if process.returncode:
            return {"error": (process.stderr.splitlines() or [f"status {process.returncode}"])[-1]}
        return json.loads(Path(directory, "result.json").read_text())


def format_result(result):
    if "error" in result:
        return f"failed ({result['error']})"
    seconds = result["seconds"]
    scale, unit = next(
        pair
        for pair in ((1e6, "µs"), (1e3, "ms"), (1, "s"))
        if seconds * pair[0] < 999.5 or pair[0] == 1
    )
    return f"{seconds * scale:.3g} {unit}, {result['peak_gb']:.2f} GB"


def find_version(package):
    try:
        return version(package)
    except PackageNotFoundError:  # a peer's package; its rows report the failure
        return None


def run_benchmarks(only, output, is_quick):
    import torch

    versions = {name: find_version(name) for name in PACKAGES}
    report = {
        "cores": len(os.sched_getaffinity(0)),
        "versions": versions,
        "quick": is_quick,
        "rows": [],
    }
    print(
        "| Feature | Interface | Input | cgplugin | Peers | Ratio | Target |",
        "|---" * 7 + "|",
        sep="\n",
    )
    failed = False
    rows = [row for row in list_rows(torch.cuda.is_available()) if only in " ".join(row[:3])]
    if is_quick:
        rows = [row._replace(peers={}) for row in select_smallest_inputs(rows)]
    for row in rows:
        python = TORCHFORCE_PYTHON if row.interface == "TorchForce" else sys.executable
        result = measure(row.measurement, python, is_quick)
        peers = {name: measure(call) for name, call in row.peers.items()}
        results, ratio = [result, *peers.values()], None
        if any("error" in result for result in results):
            failed = True
        elif peers:
            ratio = min(peer["seconds"] for peer in peers.values()) / result["seconds"]
        verdict = ""
        if ratio and row.target:
            verdict = f"{row.target:.2g}×" + ", missed" * (ratio < row.target)
        peer_text = "; ".join(f"{name}: {format_result(peer)}" for name, peer in peers.items())
        cells = (
            *row[:3],
            format_result(result),
            peer_text,
            f"{ratio:.3g}×" if ratio else "",
            verdict,
        )
        print("|", " | ".join(cells), "|", flush=True)
        report["rows"].append(row._asdict() | {"result": result, "peers": peers, "ratio": ratio})
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(json.dumps(report, indent=1), encoding="utf-8")
    if failed or not report["rows"]:
        sys.exit("a measurement failed" if failed else f"no row has {only!r} in it")
    print(f"Wrote {output}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="keep the rows that have this text in them")
    parser.add_argument(
        "--quick", action="store_true", help="time the smallest inputs once, without the peers"
    )
    parser.add_argument("--output", type=Path, default="bench.json")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_in_process(*options.measure)
    else:
        run_benchmarks(options.only, options.output, options.quick)
