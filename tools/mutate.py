"""Remove each sync, and the manifest's lock, one at a time, and check that a test then fails.

python tools/mutate.py [PART_OF_A_PATH]
"""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[1]
TESTS = [
    "tests/storage/test_syncs.py",
    "tests/upkeep/test_backup.py::test_a_backup_cut_off_at_any_call_is_a_store_and_can_be_run_again",
    "tests/storage/test_crashes.py::test_a_power_cut_at_every_call",
    "tests/storage/test_simulation.py",
    "tests/storage/test_crashes.py::test_a_kill_at_every_call_then_the_same_change_again_then_a_power_cut",
]
LIGHTNING = [
    "-m",
    "slow",
    "-k",
    "durable",
    "tests/frameworks/test_lightning.py",
]  # it needs PyTorch
OTHERS = [
    ("castore/system/fs.py", "os.O_RDWR | os.O_DSYNC", "os.O_RDWR"),
    ("castore/storage/log/manifest.py", "log.file.lock(shared=self._shared)", "pass"),
]


def mutants():
    for path in sorted((REPO / "castore").rglob("*.py")):
        text = path.read_text()
        functions = [
            node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef)
        ]
        for function in functions:
            for node in ast.walk(function) if function.name != "commit" else ():  # macOS only
                called = isinstance(node, ast.Expr) and getattr(node.value, "func", None)
                if getattr(called, "attr", "") == "sync":
                    lines = text.splitlines(keepends=True)
                    lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + "pass\n"]
                    yield (
                        path.relative_to(REPO),
                        f"{function.name}: {ast.unparse(node)}",
                        "".join(lines),
                    )
    for path, old, new in OTHERS:
        yield path, old, (REPO / path).read_text().replace(old, new)


def first_failure(path, source, thorough):
    with tempfile.TemporaryDirectory() as copy:
        for folder in ("castore", "tests", "tools"):
            shutil.copytree(REPO / folder, Path(copy, folder))
        shutil.copy(REPO / "pyproject.toml", copy)
        Path(copy, path).write_text(source)
        tests = LIGHTNING if Path(path).stem == "lightning" else TESTS
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "-rf", *tests]
        env = {"PYTHONPATH": copy, "THOROUGH": "1" * thorough}
        said = subprocess.run(
            command, cwd=copy, env=os.environ | env, capture_output=True, text=True
        ).stdout
    return next(
        (
            line.split(" - ")[0].partition("::")[2]
            for line in said.splitlines()
            if line.startswith("FAILED")
        ),
        None,
    )


if __name__ == "__main__":
    assert sys.argv[1:] or not first_failure("castore/py.typed", "", True), (
        "the tests fail with nothing removed"
    )
    survivors = 0
    for path, what, source in mutants():
        if all(part in f"{path} {what}" for part in sys.argv[1:]):
            failure = first_failure(path, source, False) or first_failure(path, source, True)
            survivors += failure is None
            print(f"{path} {what} -> {failure or 'NO TEST FAILED'}", flush=True)
    sys.exit(bool(survivors))
