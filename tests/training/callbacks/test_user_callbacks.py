"""The user's callbacks: what they see, how they stop a run, and what is said of those that would do nothing."""

import json
from pathlib import Path

import pytest
import torch
from support import rows, run

from rollspec.training import Callback, load_policy
from rollspec.training.callbacks.user_callbacks import UserCallbacks


def with_methods(*names, base=object):
    return type("Mine", (base,), {name: lambda *arguments: None for name in names})()


def stopping_in(hook, frames):
    def stop(self, progress, *arguments):
        if progress.frames == frames:
            progress.stop()

    return type("Stopper", (Callback,), {hook: stop})()


def test_the_hooks_come_in_order_and_see_the_evaluation():
    calls = []

    class Recorder(Callback):
        def before_training(self, progress):
            calls.append("start")

        def after_update(self, progress, metrics):
            calls.append(progress.frames)

        def after_evaluation(self, progress, metrics):
            calls.append("evaluation")
            metrics["doubled"] = 2 * metrics["eval_return_mean"]

        def after_checkpoint(self, progress, path):
            calls.append(path.name)

    summary = run(batches=3, callbacks=[Recorder()])
    assert calls == ["start", 32, 64, "evaluation", "000000000064.pt", 96, "evaluation", "000000000096.pt"]
    last = rows("run/metrics.csv")[-1]
    assert float(last["doubled"]) == pytest.approx(2 * float(last["eval_return_mean"]))
    assert "stopped_early" not in summary


@pytest.mark.parametrize(
    ("hook", "frames"),
    [("before_training", 0), ("after_update", 32), ("after_evaluation", 64), ("after_checkpoint", 64)],
)
def test_any_hook_can_end_the_run_and_a_resume_leaves_it_ended(hook, frames):
    summary = run(callbacks=[stopping_in(hook, frames)])
    assert (summary["frames"], summary["best_frames"], summary["stopped_early"]) == (frames, frames, True)
    assert json.loads(Path("run/summary.json").read_text())["eval_episodes"] == 3
    with pytest.warns(UserWarning, match=f"a callback has ended this run at {frames} frames"):
        again = run(resume=True, callbacks=[stopping_in(hook, None)])
    assert again | {"seconds": 0} == summary | {"seconds": 0}


def test_without_its_callback_a_stopped_run_goes_on_as_if_unbroken():
    run("whole", batches=3)
    run("parts", batches=3, callbacks=[stopping_in("after_update", 32)])
    assert run("parts", batches=3, resume=True)["frames"] == 96
    torch.testing.assert_close(*(load_policy(f, "latest").state_dict() for f in ("whole", "parts")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (
            lambda progress: None,
            "never calls the callback <lambda>. .* before_training, after_update, after_evaluation",
        ),
        (with_methods(base=Callback), "never calls the callback Mine"),
        (with_methods("on_step"), "never calls Mine.on_step"),
        (with_methods("_on_step"), "never calls Mine._on_step"),
        (with_methods("after_update", "after_evalution"), "never calls Mine.after_evalution"),
        (with_methods("after_training"), "never calls Mine.after_training"),
        (with_methods("after_evaluation"), "the evaluation has episodes=0"),
        (with_methods("state_dict"), "needs both state_dict and load_state_dict"),
    ],
)
def test_what_would_never_be_called_is_named(callback, message):
    with pytest.warns(UserWarning, match=message):
        UserCallbacks([callback], evaluates=False)


@pytest.mark.filterwarnings("error")
def test_an_inherited_hook_is_no_cause_for_a_warning():
    UserCallbacks([with_methods("after_update", base=Callback)], evaluates=False)


@pytest.mark.filterwarnings("error")
def test_a_method_that_the_callback_calls_itself_is_no_cause_for_a_warning():
    class Notifier:
        def __init__(self, on_solved):
            self.on_solved = on_solved

        def after_update(self, progress, metrics):
            self._on_best()

        def _on_best(self):
            self.on_solved()

    UserCallbacks([Notifier(print)], evaluates=False)


class TakesTooFew:
    def after_checkpoint(self, progress):
        pass


class CannotBeSaved:
    def state_dict(self):
        return {"lock": object()}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (TakesTooFew(), r"TakesTooFew.after_checkpoint must take \(progress, path\)"),
        (Callback, r"Give an object of it: Callback\(\)"),
        (CannotBeSaved(), "CannotBeSaved.state_dict.* cannot go into a checkpoint"),
    ],
)
def test_a_callback_that_would_fail_later_fails_before_the_first_batch(callback, message):
    batches = []
    counter = type("Counter", (), {"after_update": lambda *arguments: batches.append(1)})()
    with pytest.raises(TypeError, match=message):
        run(callbacks=[counter, callback])
    assert not batches


@pytest.mark.parametrize("progress", [True, False])
def test_the_progress_bar_says_why_it_has_ended_early(progress, capsys):
    run(callbacks=[stopping_in("after_update", 32)], progress=progress)
    assert ("A callback has ended the training at 32 frames." in capsys.readouterr().err) == progress
