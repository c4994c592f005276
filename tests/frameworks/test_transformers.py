"""The Hugging Face Trainer, with a real kill."""

import importlib
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import castore
from tests.helpers import damage, flip, notes, python

pytestmark = pytest.mark.slow

JOB = """
    import torch, transformers
    from castore.transformers import Callback

    class Killer(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            note(state.global_step, f"steps-{os.path.basename(args.output_dir)}")
            if __name__ == "__main__" and state.global_step == 7:
                die()

    def trainer(name, **options):
        transformers.set_seed(0)
        config = transformers.GPT2Config(
            vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2,
            bos_token_id=0, eos_token_id=0,
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (24, 8))]
        arguments = transformers.TrainingArguments(
            name, max_steps=10, save_steps=2, eval_steps=2, eval_strategy="steps", use_cpu=True,
            per_device_train_batch_size=4, save_total_limit=1, report_to=[], disable_tqdm=True,
            learning_rate=0.01, **options,
        )
        callback = Callback(castore.Store("store").thread(name, keep_last=1))
        return callback, transformers.Trainer(
            transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows[:16],
            eval_dataset=rows[:16], callbacks=[callback, Killer()],
        )

    # The loss falls, so by this measure the first checkpoint stays the best.
    WORST = {"metric_for_best_model": "loss", "greater_is_better": True}
    if __name__ == "__main__":
        trainer("killed", **WORST)[1].train()
"""


@pytest.fixture
def job(app):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    sys.path.insert(0, os.getcwd())
    return importlib.import_module(app(JOB))


def test_a_killed_run_resumes_on_an_empty_disk_to_the_same_bits(store, job):
    python(job.__file__, code=-signal.SIGKILL)
    shutil.rmtree("killed")
    callback, resumed = job.trainer("killed", **job.WORST)
    assert sorted(os.listdir("killed")) == ["checkpoint-2", "checkpoint-6"]
    resumed.train(resume_from_checkpoint=callback.latest)
    callback, whole = job.trainer("whole", **job.WORST)
    whole.train(resume_from_checkpoint=callback.latest)
    assert notes("steps-killed") == [*map(str, [*range(1, 8), *range(7, 11)])]
    ends = resumed.model.state_dict(), whole.model.state_dict()
    job.torch.testing.assert_close(*ends, rtol=0, atol=0)
    history = store.thread("killed").history()
    assert [each.metrics["step"] for each in history] == [10, 2]
    assert history[0].metrics["eval_loss"] < history[1].metrics["eval_loss"]
    assert damage(store) == []


def test_a_torn_folder_is_set_aside_and_never_resumed_from(job):
    job.trainer("run")[1].train()
    whole = Path("run/checkpoint-10/model.safetensors").read_bytes()
    job.trainer("run")
    assert os.listdir("run") == ["checkpoint-10"]
    flip("run/checkpoint-10/model.safetensors", 5000)
    os.mkdir("run/checkpoint-12")
    with pytest.warns(RuntimeWarning, match="may be torn"):
        _, trainer = job.trainer("run")
    assert Path("run/checkpoint-10/model.safetensors").read_bytes() == whole
    assert sorted(name[:11] for name in os.listdir("run"))[1:] == ["unstored-10", "unstored-12"]
    assert trainer.train(resume_from_checkpoint=True).global_step >= 10


def test_another_kind_of_thread_is_refused(store, job):
    store.thread("mine").save({"n": 1})
    with pytest.raises(castore.UsageError, match="a thread of its own"):
        job.trainer("mine")
