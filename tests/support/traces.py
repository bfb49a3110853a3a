"""Runs `hpccoll trace` in this process, and reads its results as a user's script would."""

import contextlib
import io
import json
import re
from typing import NamedTuple

from hpccoll.cli import main


class Merged(NamedTuple):
    stdout: str
    stderr: str
    calls: list  # the timeline's slices, each with the name of its "track"

    def of(self, rank, name=None):
        return [call for call in self.calls if call["pid"] == rank and name in (None, call["name"])]

    def waited_for(self, rank):
        """Return the seconds in collectives, and in receives."""
        row = re.search(rf"^  {rank} \(.*\) +\d+ +(\S+) +(\S+)$", self.stdout, re.MULTILINE)
        return float(row[1]), float(row[2])

    def totals(self, name):
        """Return the calls and the bytes."""
        row = re.search(rf"^  {name} +(\d+) +(\d+) ", self.stdout, re.MULTILINE)
        return int(row[1]), int(row[2])


def merge(directory, *flags):
    output = directory.with_suffix(".json")
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        assert main(["trace", str(directory), "-o", str(output), *flags]) == 0
    events = json.loads(output.read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    calls = [e | {"track": tracks[e["tid"]]} for e in events if e["ph"] == "X"]
    return Merged(stdout.getvalue(), stderr.getvalue(), calls)
