"""The prior, estimated by several processes."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.nvib import tiny
from uqtool.distributed import sharing_rows
from uqtool.nvib import attach

# Each process's rows: uneven shares, then an empty one.
SHARES = ([(0, 2), (1,)], [(), (0, 1, 2)])


def estimate(rows, sharded):
    model = tiny.build("t5")
    nvib = attach(model)
    with sharing_rows(), nvib.estimate_prior(sharded=sharded):
        for row in rows:
            model(**tiny.batch("t5", (row,)))
    return nvib.prior_tensors()


def worker(rank, folder):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2
    )
    for case, shares in enumerate(SHARES):
        save_file(estimate(shares[rank], sharded=True), folder / f"{case}-{rank}")


@pytest.mark.slow
def test_two_processes_get_the_prior_of_one(tmp_path):
    torch.multiprocessing.spawn(
        worker, (tmp_path,), nprocs=2
    )  # autograd refuses to run after a fork

    whole = estimate((0, 1, 2), sharded=False)
    for case in range(len(SHARES)):
        first, second = (load_file(tmp_path / f"{case}-{rank}") for rank in range(2))
        assert_close(first, second, atol=0, rtol=0)
        assert_close(first, whole, atol=1e-12, rtol=1e-12)
