"""Under tools/rigs/powercut-rig: `python -m tools.torture.powercut work`, then `check ROUNDS`."""

import os
import sys

from tools.torture import workload


def main(phase):
    root, os.environ["TORTURE_LOG"] = f"{os.environ['MNT']}/store", f"{os.environ['ACKS']}/log"
    made = f"{os.environ['ACKS']}/made"
    if phase == "work":
        if not os.path.exists(made):
            workload.make_store(root)
            open(made, "x").close()
        for n in range(3):
            workload.fork_worker(root, f"{os.environ['ROUND']} {n}")
        os.wait()
    elif os.path.exists(made):
        acks = workload.Acks().update()
        workload.check(root, acks)
        if int(os.environ["ROUND"]) + 1 == int(sys.argv[2]):
            workload.finish(root)
            print(f"{sys.argv[2]} cuts, {acks.commits} acknowledged writes, none lost")


if __name__ == "__main__":
    main(sys.argv[1])
