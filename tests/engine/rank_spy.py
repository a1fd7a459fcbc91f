"""`ciou`, but each process saves its parameters after every step, in the folder RANK_WEIGHTS."""

import os
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ciou_plugin.cli import main


def save(optimizer, *_):
    values = [parameter.detach().flatten() for group in optimizer.param_groups for parameter in group["params"]]
    torch.save(torch.cat(values), Path(os.environ["RANK_WEIGHTS"]) / f"{os.environ['RANK']}.pt")


if __name__ == "__main__":
    register_optimizer_step_post_hook(save)
    main()
