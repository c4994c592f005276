"""One rank of a sharded training job: python sharded_job.py RANK RANKS STORE THREAD HOW DIE_AT."""

import os
import signal
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import castore
from castore.torch import Reader, Writer

rank, ranks, root, name, how, die_at = sys.argv[1:]
rank, ranks = int(rank), int(ranks)
torch.set_num_threads(1)
meeting = f"file://{os.path.abspath(os.environ['MEETING'])}"
dist.init_process_group("gloo", meeting, timedelta(seconds=60), ranks, rank)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(400, 401), torch.nn.Tanh(), torch.nn.Linear(401, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
thread, saving_group = castore.Store(root).thread(name, keep_last=2), dist.new_group()


def state(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


class Dying(Writer):
    """The last rank is killed with its blobs written, before the coordinator hears of them."""

    def write_data(self, plan, planner):
        written = super().write_data(plan, planner)
        if rank == ranks - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return written


found = state(0)
if thread.exists:
    dcp.load(found, storage_reader=Reader(thread))
    set_state_dict(
        model, optimizer, model_state_dict=found["model"], optim_state_dict=found["optimizer"]
    )
else:
    optimizer.state.clear()
if how == "copy":
    dcp.save(state(found["step"]), storage_writer=Writer(castore.Store(root).thread("copy")))
saving = None
for step in range(found["step"] + 1, 6):
    batch = torch.randn(8, 400, generator=torch.Generator().manual_seed(step * 10 + rank))
    (loss := model(batch).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    writer = (Dying if step == int(die_at) else Writer)(thread, metrics={"loss": loss})
    if how == "async":
        saving and saving.result()
        saving = dcp.async_save(state(step), storage_writer=writer, process_group=saving_group)
    else:
        dcp.save(state(step), storage_writer=writer)
saving and saving.result()
dist.destroy_process_group()
