from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import At, rows, run
from torchrl.objectives import ClipPPOLoss

from rollspec.training import PPO, load_policy
from rollspec.training.callbacks.tuning_values import convert_like


def edit(frames, text, encoding="utf-8"):
    return At(frames, lambda: Path("run/tuning.yaml").write_text(text, encoding))


def column(name, table="metrics"):
    return [float(row[name]) for row in rows(f"run/{table}.csv")]


def test_an_edit_holds_from_the_next_batch_is_logged_and_survives_a_resume():
    values = {"lr": 0, "weight_decay": 0.1, "entropy_coeff": 0.2, "gamma": 0.3, "lmbda": 0.4}
    text = "".join(f"{name}: {value}\n" for name, value in values.items()) + "env:\n  drift: 5\n"
    options = {"algorithm": partial(PPO, epochs=1, schedules={"gamma": "linear"}), "episode_keys": ["drift"]}
    run(batches=4, callbacks=[edit(64, text)], **options)
    Path("run/tuning.yaml").unlink()
    with pytest.warns(UserWarning, match=r"still hold.*'env.drift': 5.*'lr': 0"):
        run(batches=6, resume=True, **options)
    for name, value in values.items():
        assert column(name)[2:] == [value] * 4 and column(name)[1] != value
    assert all(loss != 0 for loss in column("loss_entropy")[2:])
    torch.testing.assert_close(load_policy("run", 64).state_dict(), load_policy("run", 192).state_dict())
    assert [5 * (frames > 64) for frames in column("frames", "episodes")] == column("drift", "episodes")
    assert [(row["frames"], row["name"]) for row in rows("run/tuning.csv")] == [
        ("64", n) for n in [*values, "env.drift"]
    ]


def test_an_override_on_resuming_beats_an_earlier_edit_for_good():
    run(batches=2, callbacks=[edit(32, "lr: 0.01")])
    for batches in (3, 4):
        run(batches=batches, resume=True, algorithm=partial(PPO, lr=1e-5))
    assert column("lr") == [3e-4, 0.01, 1e-5, 1e-5]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("lr: 5e-4", "utf-8"),
        ("# é\r\nlr: 0.0005  \r\n\r\n", "utf-8-sig"),
        ("lr: 5.0E-4\n", "utf-16"),
        ("algo: {lr: .5e-3}\nenv:", "utf-8"),
    ],
)
def test_a_file_as_people_save_it(text, encoding):
    run(batches=2, callbacks=[edit(32, text, encoding)])
    assert column("lr") == [3e-4, 5e-4]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("env: {drift: [1,", "not a valid YAML"),
        ("gamma:", "gamma must be a number"),
        ("gamma: 0,9", "gamma must be a number"),
        ("gamma: 2", "from 0 to 1"),
        ("gama: 0.9", "Did you mean gamma"),
        ("lr: 0.7", "duplicate key"),
        ("env: {drift: 1, drif: 1}", "Did you mean 'drift'"),
        ("env: {drift: high}", "cannot be 'high'"),
        ("env: {drift: .inf}", "cannot be inf"),
        ("env: {drift: true}", "cannot be True"),
        ("env: {push: 1}", "cannot be 1"),
        ("a: &a [1]\nb: *a", "alias"),
        ("a: " + "[" * 1000, "nesting limit"),
        ("#" * 70_000, "size limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_wrong_file_warns_once_and_changes_nothing(mistake, message):
    with pytest.warns(UserWarning, match=f"(?s)nothing changed.*{message}") as caught:
        run(
            batches=3,
            callbacks=[edit(32, f"lr: 0.5\n{mistake}")],
            episode_keys=["drift"],
            evaluation={"episodes": 0, "final_episodes": 0},
        )
    assert sum("nothing changed" in str(warning.message) for warning in caught) == 1
    assert column("lr") == [3e-4] * 3 and not any(column("drift", "episodes")) and not rows("run/tuning.csv")


@pytest.mark.parametrize(("fixed", "kept"), [({}, False), ({"pay": 1.0}, True)])
def test_scores_from_before_an_env_was_changed_do_not_compete(fixed, kept):
    evaluation = {"episodes": 2, "final_episodes": 2, "env_attrs": fixed}
    summary = run(env="toy_envs:Counter", batches=4, callbacks=[edit(96, "env: {pay: 0.5}")], evaluation=evaluation)
    assert (summary["best_frames"], summary["eval_return_mean"]) == (128, 5 if kept else 2.5)
    assert Path("run/checkpoints/previous-best.pt").exists() != kept


def test_a_coefficient_that_the_loss_was_given_is_not_logged_or_tuned_as_ours():
    algorithm = partial(PPO, loss=partial(ClipPPOLoss, clip_epsilon=0.01), schedules={"clip_epsilon": "linear"})
    with pytest.warns(UserWarning, match="'clip_epsilon' cannot be tuned"):
        run(batches=2, algorithm=algorithm, callbacks=[edit(32, "clip_epsilon: 0.3")])
    assert {"clip_epsilon", "critic_coeff"} & rows("run/metrics.csv")[0].keys() == {"critic_coeff"}


@pytest.mark.parametrize(
    ("current", "value", "expected"),
    [
        (3, 4.0, 4),
        (0.5, 2, 2.0),
        (np.float32(1), 2, np.float32(2)),
        ([1, 2], [3.0], [3]),
        (3, 4.5, None),
        (np.uint8(3), 300, None),
        (np.array([1, 2]), [1, 0.5], None),
        ({"a": 1}, {"b": 1}, None),
    ],
)
def test_a_tuned_value_takes_the_attributes_type_or_is_refused(current, value, expected):
    if expected is None:
        with pytest.raises(ValueError, match="cannot be"):
            convert_like(current, value, "x")
    else:
        assert repr(convert_like(current, value, "x")) == repr(expected)
