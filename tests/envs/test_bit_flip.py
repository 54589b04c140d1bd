import numpy as np
from gymnasium.utils.env_checker import check_env

from rollspec.envs import BitFlip


def test_flipping_the_bits_that_differ_reaches_the_goal_and_anything_else_runs_out_of_steps():
    env = BitFlip(4)
    check_env(env, skip_render_check=True)
    seen, _ = env.reset(seed=0)
    *misses, last = [env.step(bit)[1:] for bit in np.flatnonzero(seen["achieved_goal"] != seen["desired_goal"])]
    assert last == (0, True, False, {"is_success": True}) and all(each[:3] == (-1, False, False) for each in misses)

    env = BitFlip(15)
    env.reset(seed=0)
    assert [env.step(0)[1:4] for _ in range(15)] == [(-1, False, False)] * 14 + [(-1, False, True)]
