"""What a run ran on."""

import os
import platform
import re
import subprocess
from pathlib import Path

import psutil

from benchmarks.peers.frameworks import ENVIRONMENT

IN_MEMORY = ("tmpfs", "ramfs")


def describe(folder):
    cpus = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    return (
        f"Python {platform.python_version()}, {platform.system()}, {os.cpu_count()} cores of "
        f"{named[1] if named else platform.machine()}, {file_system(folder)}, "
        f"load average {os.getloadavg()[0]:.1f} at the start"
    )


def file_system(folder):
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype


def version(framework):
    program = f"import importlib.metadata as m; print(m.version({framework.distribution!r}))"
    command = [framework.python, "-c", program]
    return subprocess.check_output(command, env=ENVIRONMENT, text=True).strip()
