"""Run castore beside its peers. A ratio is castore's figure over the peer's in the same round."""

import argparse
import importlib
import pkgutil

import tools.benchmarks
from tools.benchmarks.harness import BENCHMARKS, Bench

for module in pkgutil.iter_modules(tools.benchmarks.__path__):
    if module.name != "__main__":
        importlib.import_module(f"tools.benchmarks.{module.name}")  # which fills BENCHMARKS

parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(BENCHMARKS)}")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--dir", default=".cache/bench-data", help="a folder on the disk to measure")
parser.add_argument(
    "--postgres", metavar="URL", help="also run PostgresSaver and DBOS on that server"
)
options = parser.parse_args()
if unknown := set(options.names) - BENCHMARKS.keys():
    parser.error(f"no benchmark is called {min(unknown)}")
bench = Bench(options)
bench.row("work", "castore", "against", "ratio (range)", "target")
bench.row(*["---"] * 5)
for name in options.names or BENCHMARKS:
    BENCHMARKS[name](bench)
