import re
from functools import partial

import pytest
import toy_envs
from support import ROOT, python

from rollspec.collectors import check
from rollspec.specs import EnvRecipe


def verdicts(env):
    report = check(env, steps=60, num_envs=3)
    return report, [finding.passed for finding in report.findings]


def test_a_sound_env_passes():
    report, passed = verdicts("CartPole-v1")
    assert report.ok and passed == [True] * 4 and "did not differ in 60 steps" in str(report)


@pytest.mark.parametrize(
    ("env", "expected", "message"),
    [
        (toy_envs.OutOfBounds, [False, True, True, True], "outside -1.0 to 1.0"),
        (toy_envs.GlobalNoise, [True, False, None, False], "self.np_random"),
        (toy_envs.Counter, [True, True, True, False], "from one episode to the next"),
        (partial(toy_envs.Faulty, "shape"), [False], r"shape \(1,\)"),
    ],
)
def test_each_fault_is_found_and_has_a_mend(env, expected, message):
    report, passed = verdicts(env)
    assert passed == expected and not report.ok and re.search(message, str(report))


def test_shared_sprites_are_caught_and_isolation_cures_them(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    report, passed = verdicts("sprite_env:SpriteEnv")
    assert passed == [True, True, False, True]
    assert re.search(r"step 0 of env 0, in next.observation.*isolated=True", str(report))
    assert verdicts(EnvRecipe("sprite_env:SpriteEnv", isolated=True))[0].ok


@pytest.mark.slow
def test_64_isolated_envs_see_only_their_own_sprites_in_little_memory():
    shared, isolated = python(ROOT / "examples" / "sprite_env.py").stdout.splitlines()
    assert not shared.startswith("isolated=False: 0 wrong")
    assert float(re.fullmatch(r"isolated=True: 0 wrong frames, 64 workers, at most (.*) MB each", isolated)[1]) <= 40


def test_it_plays_on_into_a_second_episode_or_says_that_it_saw_none():
    report = check(partial(toy_envs.Reseeding, 70), steps=20, num_envs=2)
    assert re.search("FAILED  repeats: .* step 70 ", str(report))
    report = check(partial(toy_envs.Reseeding, 70), steps=5, num_envs=2)
    assert report.ok and "no episode ended in 50 steps" in str(report)
