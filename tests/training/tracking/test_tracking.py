import os
import threading
from functools import partial

import pytest
from support import At, rows, run, wait_until
from torchrl.record.loggers import CSVLogger, MLFlowLogger, TensorboardLogger

from rollspec.training import PPO
from rollspec.training.tracking.trackers import Tracker


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 3),
        ({"statistic": "min"}, 1),
        ({"statistic": "max"}, 6),
        ({"statistic": "p75"}, 4),
        ({"statistic": "best"}, 9),
        ({"statistic": "ratio", "per": "lines"}, 9 / 6),
    ],
)
def test_trackers_against_numbers_worked_on_paper(options, expected):
    tracker = Tracker("score", window=3, **options)
    assert tracker.value is None
    for row in [
        {"score": 9, "lines": 1},
        {"score": 1, "lines": 0},
        {},
        {"score": 6, "lines": 4},
        {"score": 2, "lines": 2},
    ]:
        tracker.add(row)
    assert tracker.value == expected


def test_episodes_keep_raw_returns_and_chosen_info_and_text_stays_text():
    trackers = {"per_line": {"key": "score", "statistic": "ratio", "per": "lines"}}
    assert run(episode_keys=["score", "name"], trackers=trackers)["per_line"] == 2
    assert {(row["score"], row["name"]) for row in rows("run/episodes.csv")} == {("6.0", "'=1+1")}
    summary = run("other", env="CartPole-v1", algorithm=partial(PPO, normalize_rewards=True))
    assert summary["return_mean"] == summary["length_mean"]


def test_a_tracker_that_finds_nothing_warns_and_a_wrong_one_is_refused():
    with pytest.warns(UserWarning, match="tracker typo is empty"):
        run(trackers={"typo": {"key": "scor"}}, batches=2)
    with pytest.raises(ValueError, match="tracker odd: statistic must be"):
        run("other", trackers={"odd": {"statistic": "median"}})


@pytest.mark.slow
def test_mlflow_gets_parameters_metrics_and_checkpoints_in_one_run_across_a_resume(tmp_path):
    import mlflow

    logger = partial(
        MLFlowLogger,
        "test",
        uri := f"sqlite:///{tmp_path}/mlflow.db",
        artifact_location=str(tmp_path / "files"),
    )
    run(batches=4, loggers=[logger], config={"algo": {"lr": 0.1}}, episode_keys=["score"])
    run(batches=6, loggers=[logger], config={"algo": {"lr": 0.2}}, resume=True)
    client = mlflow.MlflowClient(uri)
    (found,) = client.search_runs([client.get_experiment_by_name("test").experiment_id])
    assert found.data.params == {"algo.lr": "0.1"} and found.info.status == "FINISHED"
    history = client.get_metric_history(found.info.run_id, "loss_critic")
    expected = [(int(row["frames"]), pytest.approx(float(row["loss_critic"]))) for row in rows("run/metrics.csv")]
    assert sorted((point.step, point.value) for point in history) == expected
    scores = client.get_metric_history(found.info.run_id, "episode/score")
    assert len(scores) == sum(int(row["frames"]) <= 128 for row in rows("run/episodes.csv"))
    assert len(client.list_artifacts(found.info.run_id, "checkpoints")) == 3


def test_tensorboard_and_any_other_torchrl_logger():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(
        loggers=[partial(TensorboardLogger, "board", "logs"), CSVLogger("plain", "logs")],
        config={"a": {"b": [1]}},
    )
    assert [point.step for point in EventAccumulator("logs/board").Reload().Scalars("loss_critic")] == list(
        range(32, 193, 32)
    )
    assert "loss_critic.csv" in os.listdir("logs/plain/scalars")


def test_a_logger_that_fails_does_not_end_the_run():
    class Broken(CSVLogger):
        def log_scalar(self, *args, **kwargs):
            raise ConnectionError("down")

    with pytest.warns(UserWarning, match="failed, and training goes on") as caught:
        assert run(loggers=[Broken("x", "logs"), lambda: 1 / 0])["frames"] == 192
    assert sum("training goes on" in str(warning.message) for warning in caught) == 2


@pytest.mark.slow
def test_mlflow_keeps_its_run_and_mends_a_name_that_it_would_refuse(tmp_path, monkeypatch):
    import mlflow

    class Odd:
        def after_update(self, progress, metrics):
            metrics["gain (%)"] = metrics["/../a//b/"] = 1.0

    factory = partial(MLFlowLogger, "test", uri := f"sqlite:///{tmp_path}/mlflow.db")
    with pytest.raises(ZeroDivisionError):  # before any checkpoint
        run(loggers=[factory], callbacks=[At(32, lambda: 1 / 0)], config={"uri": "db://me:hunter2@host"})
    client = mlflow.MlflowClient(uri)
    search = partial(client.search_runs, [client.get_experiment_by_name("test").experiment_id], run_view_type=3)
    run(batches=2, loggers=[factory], resume=True, callbacks=[Odd()])
    monkeypatch.setenv("MLFLOW_RUN_ID", search()[0].info.run_id)
    logger = factory()
    for batches in (3, 4):
        run(batches=batches, loggers=[logger], resume=True)
    (found,) = search()
    assert found.info.lifecycle_stage == "active" and "hunter2" not in str(found.data.params)
    assert found.data.metrics["gain ___"] == 1 and len(client.get_metric_history(found.info.run_id, "loss_critic")) == 4


def test_training_goes_on_through_an_outage_and_the_rows_follow():
    class Remote(CSVLogger):
        def log_metrics(self, metrics, step):
            if not back.is_set():
                back.wait(), failed.append(step)
                raise ConnectionError("down")
            steps.append(step)

    class Reconnect:
        def after_checkpoint(self, progress, path):
            if progress.frames == 192:  # the end of training
                back.set(), wait_until(lambda: failed)

    back, steps, failed = threading.Event(), [], []
    with pytest.warns(UserWarning, match="down"):
        run(loggers=[Remote("x", "logs")], callbacks=[Reconnect()])
    assert failed == [32] and steps == [*range(32, 193, 32), 192]


def test_tensorboards_table_has_the_summarys_metrics():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    summary = run(loggers=[partial(TensorboardLogger, "board", "logs")], config={"lr": 0.1})
    events = EventAccumulator("logs/board/summary").Reload()
    assert b"eval_return_mean" in events.PluginTagToContent("hparams")["_hparams_/experiment"]
    assert events.Scalars("eval_return_mean")[0].value == pytest.approx(summary["eval_return_mean"])
