"""A sharded save with a rank on each NFS client. Run this module under tools/rigs/nfs-rig."""

import os
import signal
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import castore
from castore.torch import Reader, Writer

ROOTS = [f"{os.environ[mount]}/sharded" for mount in ("NFS_A", "NFS_B")]


def whole(step):
    """A frozen tensor and a changing one, each with blobs of its own, and a bundled one."""

    def noise(seed, *shape):
        return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))

    return {"frozen": noise(0, 400, 400), "trained": noise(step, 400, 400), "bias": noise(1, 4, 8)}


def parts(step, rank, mesh):
    return {
        name: DTensor.from_local(tensor.chunk(2, 1)[rank].contiguous(), mesh, [Shard(1)])
        for name, tensor in whole(step).items()
    }


class Pruned(Writer):
    """Each client prunes between the ranks' writes and the commit."""

    def finish(self, metadata, results):
        for root in ROOTS:
            castore.Store(root).prune(keep_last=1)
        super().finish(metadata, results)


class Killed(Writer):
    def finish(self, metadata, results):
        os.kill(os.getpid(), signal.SIGKILL)


def work(rank, roots, meeting, steps, writer):
    dist.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=300), 2, rank)
    mesh, thread = init_device_mesh("cpu", (2,)), castore.Store(roots[rank]).thread("t")
    for step in steps:
        dcp.save(parts(step, rank, mesh), storage_writer=writer(thread))
        found = {name: torch.zeros_like(each) for name, each in parts(step, rank, mesh).items()}
        dcp.load(found, storage_reader=Reader(thread))
        for name, each in parts(step, rank, mesh).items():
            assert torch.equal(found[name].to_local(), each.to_local())


def ranks(roots, steps, writer):
    meeting, pids = f"{tempfile.mkdtemp()}/meeting", []
    for rank in range(2):
        if not (pid := os.fork()):
            try:
                work(rank, roots, meeting, steps, writer)
                os._exit(0)
            except BaseException:
                if writer is not Killed:
                    traceback.print_exc()
                os._exit(1)
        pids.append(pid)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def check(step):
    for root in (*ROOTS, f"{os.environ['NFS_EXPORT']}/sharded"):
        store = castore.Store(root, create=False)
        torch.testing.assert_close(store.thread("t").load(), whole(step), rtol=0, atol=0)
        assert not store.verify()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    castore.Store(ROOTS[0])
    assert ranks(ROOTS, [1, 2, 3], Pruned) == [0, 0]
    check(3)
    assert ranks(ROOTS, [4], Killed) == [-signal.SIGKILL, 1]
    check(3)
    assert ranks(ROOTS[::-1], [4, 5], Pruned) == [0, 0]
    check(5)
    assert os.listdir(f"{os.environ['NFS_EXPORT']}/sharded/bonds/writing") == []
    print("5 sharded saves, 1 coordinator killed")


if __name__ == "__main__":
    main()
