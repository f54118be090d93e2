import subprocess
import sys

from tests.support import ROOT

RESULTS = ROOT / "benchmark" / "results"


def test_the_published_tables_come_from_the_stored_results():
    stored = [RESULTS / f"h100-{name}.json" for name in ("kernels", "serving")]
    command = [sys.executable, "-m", "benchmark.report", *stored, "--terabytes-per-second", "3"]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == (RESULTS / "README.md").read_text()
