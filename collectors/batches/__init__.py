"""The arrays that envs, policies and batches exchange, and every conversion between them and an env's own form.

Start at `layout.py`, which names the arrays. `rollout_buffer.py` gathers a batch's rows, and `tensordicts.py` makes
the TensorDict that the user gets.
"""
