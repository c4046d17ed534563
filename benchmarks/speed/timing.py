"""Measurement of wall time and peak memory."""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path

QUICK_VARIABLE = "CGPLUGIN_BENCH_QUICK"
IS_QUICK = QUICK_VARIABLE in os.environ
_VALIDATION_FAILED = 3  # the exit status of a command that ran to its end but made a poor model
_command_peaks = []


def measure_seconds(job, min_seconds=0.4):
    """Return the seconds per call of `job`: the best of three intervals of `min_seconds`.

    A first call warms up. A long job, and every job in quick mode, is timed once.
    """

    def time_calls(call_count):
        start = time.perf_counter()
        for _ in range(call_count):
            job()
        return (time.perf_counter() - start) / call_count

    if (first_seconds := time_calls(1)) > (1 if IS_QUICK else 8):
        return first_seconds
    call_seconds = time_calls(1)
    if IS_QUICK:
        return call_seconds
    call_count = max(1, int(min_seconds / call_seconds))
    return min(
        [call_seconds, *(time_calls(call_count) for _ in range(0 if call_seconds > 1.5 else 3))][
            call_count > 1 :
        ]
    )


def time_python(*arguments):
    """Return the seconds that a new Python process takes, and record its peak memory."""
    command_line = [sys.executable, *map(str, arguments)]

    def run_process():
        result = subprocess.run(command_line, capture_output=True, text=True)
        if result.returncode not in (0, _VALIDATION_FAILED):
            raise RuntimeError(f"status {result.returncode}: {' '.join(result.stderr.split())}")

    seconds = measure_seconds(run_process)
    _command_peaks.append(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    return seconds


def time_command(*arguments):
    return time_python("-m", "cgplugin", *arguments)


def get_peak_memory():
    """Return the peak memory in GB, on Linux. A child inherits its parent's peak at the fork."""
    process_peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return max(_command_peaks, default=process_peak) * 1024e-9
