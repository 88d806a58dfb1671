"""Worker processes that share one provider's quota, with no rate set.

python -m benchmark.measure_quota [--workers 4] [--limit 600] [--window 60] [--seconds 120] [--tokens] [--no-headers]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workflow import Agent, Engine
from workflow.testing import Fault, Reply, ScriptedServer, say

from .measuring import parser_for

TOKENS_EACH = 500
APP = "from workflow import Agent\nagent = Agent('talker')\n"


class EnforcedQuota:
    """A script for the server: a bucket that holds `limit` requests' worth, and refills evenly over `window`."""

    def __init__(self, limit, window, *, latency, tokens=False, headers=True):
        self.kind, self.cost = ("tokens", TOKENS_EACH) if tokens else ("requests", 1)
        self.limit = self.left = limit * self.cost
        self.refill, self.latency, self.tells = self.limit / window, latency, headers
        self.at, self.log = time.monotonic(), []

    def __call__(self, turn):
        now = time.monotonic()
        self.left, self.at = min(self.limit, self.left + (now - self.at) * self.refill), now
        self.log.append((now, allowed := self.left >= self.cost))
        if not allowed:
            return Fault.http(429, "rate_limit_exceeded", retry_after=(self.cost - self.left) / self.refill)
        self.left -= self.cost
        told = {
            "limit": self.limit,
            "remaining": int(self.left),
            "reset": f"{(self.limit - self.left) / self.refill:.3f}s",
        }
        headers = {f"x-ratelimit-{name}-{self.kind}": str(value) for name, value in told.items() if self.tells}
        usage = {"input_tokens": TOKENS_EACH, "output_tokens": 0}
        return Reply(say("ok"), headers=headers, usage=usage, delay=self.latency)

    def figures(self, seconds):
        """Use is counted in the second half, when the bucket's first filling has been spent."""
        start = self.log[0][0]
        served = sum(allowed for at, allowed in self.log if seconds / 2 <= at - start < seconds)
        refused = sum(not allowed for _, allowed in self.log)
        used = served * self.cost / (self.refill * seconds / 2)
        return {"requests": len(self.log), "refused": round(refused / len(self.log), 4), "used": round(used, 3)}


def measure(workers, seconds, quota):
    with tempfile.TemporaryDirectory() as folder, ScriptedServer(quota) as server:
        url = f"sqlite:///{folder}/workflow.db"
        Path(folder, "app.py").write_text(APP)
        with Engine([Agent("talker")], url) as engine:
            rows = Path(folder, "rows.csv")
            count = int((quota.limit + 1.5 * quota.refill * seconds) / quota.cost)
            rows.write_text("id,input\n" + "".join(f"r{number},Hello\n" for number in range(count)))
            engine.batch("talker", rows, submit_only=True)
        command = [sys.executable, "-m", "workflow", "worker", "--app", "app.py", "--db", url]
        options = {"cwd": folder, "env": os.environ | server.env, "stdout": subprocess.DEVNULL}
        running = [subprocess.Popen(command, **options) for _ in range(workers)]
        try:
            while not quota.log or time.monotonic() < quota.log[0][0] + seconds:
                if any(each.poll() is not None for each in running):
                    raise RuntimeError("A worker ended early.")
                time.sleep(0.1)
        finally:
            for each in running:
                each.kill()
                each.wait()
    return quota.figures(seconds)


if __name__ == "__main__":
    parser = parser_for(__doc__)
    for name, default in {"workers": 4, "limit": 600, "window": 60, "seconds": 120, "latency": 1.0}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--tokens", action="store_true", help="Limit tokens in place of requests.")
    parser.add_argument("--no-headers", dest="headers", action="store_false", help="Tell of the quota only by 429s.")
    given = parser.parse_args()
    enforced = EnforcedQuota(
        given.limit, given.window, latency=given.latency, tokens=given.tokens, headers=given.headers
    )
    print(json.dumps(measure(given.workers, given.seconds, enforced)))
