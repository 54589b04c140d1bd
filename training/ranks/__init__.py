"""Several processes as one run, under `torchrun`. Start at `ranks.py`.

`connection.py` alone knows `torch.distributed`. `averaging.py` pools gradients and statistics.
"""
