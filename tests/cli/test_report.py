"""`rollspec report`: which runs it pools, and its tables and picture."""

import json
import shutil
import subprocess
import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import support
import toy_envs
from support import SAMPLES, At, make, rows

from rollspec.cli import main
from rollspec.policies import actor_critic, q_network
from rollspec.training import DQN, PrioritizedBuffer, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def report(capsys, monkeypatch):
    """Run the command for its JSON, without the time that the picture takes."""
    monkeypatch.setattr("rollspec.cli.reports.plot.draw_learning_curves", lambda *arguments: None)

    def run_command(*arguments):
        capsys.readouterr()
        main(["report", "runs", "--json", *arguments])
        return json.loads(capsys.readouterr().out)

    return run_command


def seeds_by_label(report):
    return {group["label"]: group["seeds"] for group in report["groups"]}


def stored(name, seed, score=1.0, *, env="CartPole-v1", sample="run-v1", **changes):
    """Copy a released run, as if it had been trained from Python, and change its description."""
    folder = Path("runs", name, str(seed))
    shutil.copytree(SAMPLES / sample, folder, ignore=shutil.ignore_patterns("checkpoints", "replays"))
    description = json.loads((folder / "run.json").read_text()) | {"seed": seed, "config": None}
    description["envs"][0]["id"] = env
    (folder / "run.json").write_text(json.dumps(description | changes))
    summary = json.loads((folder / "summary.json").read_text()) | {"eval_return_mean": score}
    (folder / "summary.json").write_text(json.dumps(summary))
    lines = ["frames,seconds,return_mean,eval_return_mean", f"10,1,0,{score + 10}", f"20,{2 + seed},{score},{score}"]
    (folder / "metrics.csv").write_text("\n".join(lines))
    return folder


def sweep(name, scores, **changes):
    return [stored(name, seed, score, **changes) for seed, score in enumerate(scores)]


def algorithm(name="PPO", **kwargs):
    return {"id": f"rollspec.training.{name}", "kwargs": kwargs}


class Idle:
    """An algorithm that learns nothing."""

    def __init__(self, policy, specs, lr=0.1, extra=None):
        self.settings = {"lr": lr}

    def tune(self, name, value):
        self.settings[name] = value

    def update(self, batch, done):
        return {}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Curriculum:
    def __init__(self, pace):
        self._pace = pace
        self.state = object()

    def after_update(self, progress, metrics):
        pass


def trained(name, seed, algorithm=Idle, env="toy_envs:Walk", collector=(), **options):
    folder = Path("runs", name, str(seed))
    sizes = {"policy_factory": partial(actor_critic, hidden_sizes=[2]), "total_frames": 8, "num_envs": 2, "steps": 2}
    quiet = {"evaluation": {"episodes": 0, "final_episodes": 0}, "replays": {"count": 0}, "progress": False}
    with make(env, seed=seed, num_workers=0, **sizes | dict(collector)) as opened, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "another process cannot import")
        train(opened, algorithm, folder, **{"checkpoint_every": 8} | quiet | options)
    return folder


# Which runs are pooled


@pytest.mark.parametrize(
    ("changes", "label"),
    [
        ({"algorithm": algorithm(lr=0.5)}, "PPO algo.lr=0.5"),
        ({"algorithm": algorithm(max_grad_norm=None)}, "PPO algo.max_grad_norm=None"),
        ({"algorithm": algorithm("DQN")}, "DQN"),
        ({"policy": {"id": "mine.big", "kwargs": {}}}, "PPO policy._target_=mine.big and 8 more"),
        ({"batch": [4, 8]}, "PPO collector.num_envs=4"),
        ({"total_frames": 128}, "PPO total_frames=128"),
        ({"reset_options": {"level": 2}}, "PPO collector.reset_options.level=2"),
        ({"init_from": "old"}, "PPO init_from=old"),
        ({"specs": {}}, "PPO specs="),
        ({"config": {"project": "x", "objective": "speed"}}, "PPO objective=speed"),
    ],
)
def test_runs_that_differ_in_anything_stored_are_not_pooled_whatever_their_config(report, changes, label):
    common = {"config": {"project": "x"}, "algorithm": algorithm()}
    sweep("a", [1, 2], **common)
    for seed in (2, 3, 4):
        stored("b", seed, **common | changes)
    first, second = report()["groups"]
    assert (first["seeds"], second["seeds"]) == (2, 3)
    assert second["label"].startswith(label) and first["label"] != second["label"]


def test_a_label_names_every_setting_that_differs(report):
    stored("a", 0, algorithm=algorithm(lr=1, gamma=0.9))
    stored("b", 0, algorithm=algorithm(lr=2, gamma=0.8))
    stored("c", 0, algorithm=algorithm(lr="2", gamma=0.8))
    labels = ["PPO algo.lr=1 algo.gamma=0.9", "PPO algo.lr=2 algo.gamma=0.8", "PPO algo.lr=2 algo.gamma=0.8 #2"]
    assert list(seeds_by_label(report())) == labels


@pytest.mark.parametrize("sample", ["run-v1", "lists-v1", "lists-v2", "run-v3"])
def test_the_commands_runs_of_every_format_pool_whatever_their_workers_and_logs(report, sample):
    config = json.loads((SAMPLES / sample / "run.json").read_text())["config"]
    for seed in (0, 1):
        config["collector"]["num_workers"] = seed
        stored("a", seed, sample=sample, config=config | {"seed": seed, "progress": bool(seed), "logger": {"n": seed}})
    assert list(seeds_by_label(report()).values()) == [2]


def test_a_seed_that_was_launched_twice_counts_once(report):
    stored("a", 0)
    stored("b", 0)
    with pytest.warns(UserWarning, match=r"b.0 is left out, since .*a.0 has the same settings and the same seed"):
        (group,) = report()["groups"]
    assert group["seeds"] == 1 and group["final"]["interval"] is None


def test_an_unfinished_run_is_kept_apart_and_compared_with_nothing(report):
    *_, last = sweep("a", [1, 2, 9], total_frames=64)
    (last / "summary.json").unlink()
    result = report("--baseline", "PPO")
    assert seeds_by_label(result) == {"PPO": 2, "PPO (unfinished)": 1}
    assert result["groups"][1]["difference"] is None


def test_a_setting_may_hold_the_runs_own_seed(report):
    for seed in (0, 1, 2):
        stored("each", seed, init_from=f"old/{seed}", config={"name": f"seed_{seed}", "env_seed": seed, "level": 0})
    assert seeds_by_label(report()) == {"PPO": 3}


def test_a_number_that_only_happens_to_be_the_seed_is_a_setting(report):
    for seed in (1, 2):
        stored("a", seed, algorithm=algorithm(epochs=seed))
    assert seeds_by_label(report()) == {"PPO algo.epochs=1": 1, "PPO algo.epochs=2": 1}


def test_warm_starts_from_one_run_are_not_those_from_each_seeds_own(report):
    sweep("one", [1, 2, 3], init_from="old/0")
    for seed in (1, 2):
        stored("own", seed, init_from=f"old/{seed}")
    assert seeds_by_label(report()) == {"PPO init_from=old/0": 3, "PPO init_from=old/SEED": 2}


def test_warm_starts_from_the_numbered_jobs_of_two_experiments_are_not_pooled(report):
    Path("old").mkdir()
    for job in (0, 1):
        stored("old", job, algorithm=algorithm(lr=job)).rename(f"old/{job}")
        stored("new", job, init_from=f"old/{job}")
    assert list(seeds_by_label(report()).values()) == [1, 1]


def test_released_runs_that_could_not_store_a_part_are_pooled_with_a_warning(report):
    sweep("a", [1, 2], algorithm=None, envs=None)
    with pytest.warns(UserWarning, match="did not store their env or algo"):
        assert seeds_by_label(report()) == {"run": 2}


def test_a_setting_can_be_ignored_by_name(report):
    for seed in (0, 1):
        stored("a", seed, config={"job": {"host": f"node{seed}"}})
    assert seeds_by_label(report()) == {"PPO job.host=node0": 1, "PPO job.host=node1": 1}
    assert seeds_by_label(report("--ignore", "job")) == seeds_by_label(report("--ignore", "*.host")) == {"PPO": 2}
    with pytest.raises(SystemExit, match="--ignore jo: no run has that setting"):
        report("--ignore", "jo")


def test_two_learning_rates_under_one_config_are_two_experiments(report):
    for seed, lr in enumerate([0.1, 0.1, 0.2]):
        trained("a", seed, partial(Idle, lr=lr), config={"project": "x"})
    assert seeds_by_label(report()) == {"Idle algo.lr=0.1": 2, "Idle algo.lr=0.2": 1}


def with_closure(value, seed):
    args = Namespace(extra=value, folder=f"job{seed}")
    return {"algorithm": lambda policy, specs: Idle(policy, specs, extra=args.extra)}


def with_policy_function(value, seed):
    return {"collector": {"policy_factory": lambda specs: actor_critic(specs, hidden_sizes=[value])}}


def with_env_function(value, seed):
    return {"env": lambda: toy_envs.Walk() if value else None}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (with_closure, "algo.args.extra=2"),
        (lambda value, seed: {"algorithm": partial(Idle, extra=lambda: value)}, "algo.extra.value=2"),
        (with_env_function, "env.value=2"),
        (lambda value, seed: {"algorithm": partial(Idle, extra=Curriculum(value))}, "algo.extra.pace=2"),
        (lambda value, seed: {"callbacks": [Curriculum(value)]}, "callbacks.0.pace=2"),
        (lambda value, seed: {"collector": {"init_random_frames": value}}, "collector.init_random_frames=2"),
        (with_policy_function, "policy.value=2"),
        (lambda value, seed: {"trackers": {"return_mean": {"window": value}}}, "trackers.return_mean.window=2"),
    ],
)
def test_what_no_recipe_can_hold_still_tells_runs_apart(report, options, words):
    for seed, value in enumerate([1, 1, 2]):
        trained("a", seed, **options(value, seed))
    first, second = report()["groups"]
    assert (first["seeds"], second["label"]) == (2, f"Idle {words}")


def test_two_classes_of_a_script_are_two_envs(report):
    for name in ("Room", "Maze"):
        (folder,) = sweep(name, [1.0])
        description = json.loads((folder / "run.json").read_text())
        description |= {"envs": None, "sketches": {"env": {"_target_": f"__main__.{name}"}}}
        (folder / "run.json").write_text(json.dumps(description))
    with pytest.warns(UserWarning, match="no rival on every env"):
        assert [group["env"] for group in report()["groups"]] == ["Maze", "Room"]


def test_a_live_edit_makes_another_experiment(report):
    for seed, text in enumerate(["", "lr: 0.5"]):
        trained("a", seed, callbacks=[At(4, partial(Path(f"runs/a/{seed}/tuning.yaml").write_text, text))])
    labels = list(seeds_by_label(report("--ignore", "callbacks")))
    assert labels == ["Idle tuning.lr from frame 4=(unset)", "Idle tuning.lr from frame 4=0.5"]


def test_a_resume_makes_another_experiment_only_if_it_changes_a_setting(report):
    trained("a", 0, partial(Idle, lr=0.2), checkpoint_every=4)
    for seed, first_lr in [(1, 0.2), (2, 0.1)]:
        folder = trained("a", seed, partial(Idle, lr=first_lr), checkpoint_every=4)
        for _ in range(2):
            (folder / "checkpoints" / "000000000008.pt").unlink()
            trained("a", seed, partial(Idle, lr=0.2), checkpoint_every=4, resume=True)
    assert seeds_by_label(report()) == {"Idle algo.lr until frame 4=(unset)": 2, "Idle algo.lr until frame 4=0.1": 1}


# The figures


def test_the_table_has_each_groups_evaluations_frames_and_time(report, capsys):
    *_, last = sweep("a", [1, 2, 9])
    (last / "summary.json").write_text(json.dumps({"format": "rollspec-summary", "version": 1, "frames": 64}))
    result = report()
    (group,) = result["groups"]
    margin = 4.302653 * (19 / 3) ** 0.5  # Student's t for 2 degrees of freedom, and a variance of 19.
    assert group["final"] == {"mean": 4, "interval": pytest.approx([4 - margin, 4 + margin]), "values": [1, 2, 9]}
    assert (group["best"]["values"], group["frames"], group["seconds"]) == ([11, 12, 19], 20, 3)
    assert result["score"] == "final"
    main(["report", "runs"])
    text = capsys.readouterr().out
    assert "4 (-6.828 to 14.83)" in text and " of 2" in text and "95% t interval" in text


def test_seeds_that_all_score_alike_are_not_shown_as_certain(report, capsys):
    sweep("a", [0.1, 0.1, 0.1])
    main(["report", "runs"])
    assert "0.1 (no spread)" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["PPO algo.lr=1", "algo.lr=1", "algo.lr=1e0", "runs/a", "runs/a/0"])
def test_a_baseline_is_named_by_its_label_or_its_folder(report, name):
    sweep("a", [1, 2, 3], algorithm=algorithm(lr=1))
    sweep("b", [5, 6, 7], algorithm=algorithm(lr=10))
    first, second = report("--baseline", name)["groups"]
    margin = 2.776445 * (2 / 3) ** 0.5  # Equal variances of 1 leave 4 degrees of freedom.
    assert first["baseline"] and first["difference"] is None
    assert second["difference"] == {"value": 4, "interval": pytest.approx([4 - margin, 4 + margin])}


@pytest.mark.parametrize(("value", "typed"), [(None, "null"), (None, "None"), (True, "true")])
def test_a_baseline_is_named_as_its_override_was_typed(report, value, typed):
    sweep("a", [1, 2], algorithm=algorithm(option=value))
    sweep("b", [5, 6], algorithm=algorithm(option="other"))
    [baseline] = [group for group in report("--baseline", f"algo.option={typed}")["groups"] if group["baseline"]]
    assert baseline["label"] == f"PPO algo.option={value}"


@pytest.mark.parametrize(("name", "message"), [("DQN", "fits no finished"), ("PPO", "fits several")])
def test_a_baseline_that_is_not_one_experiment_is_refused_with_the_choices(report, name, message):
    stored("a", 0, algorithm=algorithm(lr=1))
    stored("b", 0, algorithm=algorithm(lr=2))
    with pytest.raises(SystemExit, match=f"{message}.*'PPO algo.lr=1', 'PPO algo.lr=2'"):
        report("--baseline", name)


def two_methods_on_two_envs():
    sweep("ppo-small", [0, 1, 2, 3], env="Small", algorithm=algorithm())
    sweep("dqn-small", [4, 6, 8, 10], env="Small", algorithm=algorithm("DQN"))
    sweep("ppo-large", [-1000, -800, -600, -400], env="Large", algorithm=algorithm())
    sweep("dqn-large", [-500, -300, -100, 0], env="Large", algorithm=algorithm("DQN"))


def interquartile_means(result):
    return {method["label"]: method["interquartile_mean"]["value"] for method in result["methods"]}


def test_across_envs_each_is_scaled_from_its_lowest_run_to_its_highest(report):
    two_methods_on_two_envs()
    result = report("--baseline", "PPO")
    assert result["scales"] == {"Small": [0, 10], "Large": [-1000, 0]}
    # The middle four of eight are 0.1, 0.2, 0.2 and 0.3 for PPO, and 0.6, 0.7, 0.8 and 0.9 for DQN.
    assert interquartile_means(result) == pytest.approx({"PPO": 0.2, "DQN": 0.75})
    assert result["methods"][0]["difference"]["value"] == pytest.approx(0.55)


def test_scales_can_be_given(report):
    two_methods_on_two_envs()
    Path("scales.csv").write_text("env,low,high\nSmall,0,20\nLarge,-1000,1000\nOther,0,1")
    assert interquartile_means(report("--scales", "scales.csv")) == pytest.approx({"PPO": 0.1, "DQN": 0.375})
    for text, message in [("Small,0,1", "no row for Large"), ("Small,1,1", "line 2: low must"), ("Small,x", "two num")]:
        Path("scales.csv").write_text(f"env,low,high\n{text}")
        with pytest.raises(SystemExit, match=message):
            report("--scales", "scales.csv")


def test_a_method_is_compared_across_envs_only_if_it_has_a_score_on_each(report):
    two_methods_on_two_envs()
    sweep("sac-small", [50, 60], env="Small", algorithm=algorithm("SAC"))
    sweep("sac-large", [0, float("nan")], env="Large", algorithm=algorithm("SAC"))
    with pytest.warns(UserWarning, match="SAC is not compared across envs: it has no score on Large"):
        assert interquartile_means(report()) == pytest.approx({"PPO": 0.2, "DQN": 0.75})


def test_a_lone_method_needs_scales_and_its_differences_between_envs_are_named(report):
    sweep("small", [1, 2], env="Small", algorithm=algorithm(lr=1))
    sweep("large", [3, 4], env="Large", algorithm=algorithm(lr=2))
    with pytest.warns(UserWarning, match="give --scales"):
        assert report()["methods"] == []
    Path("scales.csv").write_text("env,low,high\nSmall,0,10\nLarge,0,10")
    with pytest.warns(UserWarning, match="PPO has other settings on each env: algo.lr"):
        assert interquartile_means(report("--scales", "scales.csv")) == pytest.approx({"PPO": 0.25})


# The files

AWKWARD = r"""a_b 5% $x$ & #1 {y} ~z^ \input <|> "q" 'r' `s` --t, [u]"""


def test_the_csv_has_the_figures_in_full_and_no_formula(report):
    two_methods_on_two_envs()
    for run in Path("runs").glob("*-small/*/run.json"):
        run.write_text(run.read_text().replace("Small", "=1+1").replace("DQN", "@DQN"))
    for run in Path("runs").glob("dqn-large/*/run.json"):
        run.write_text(run.read_text().replace("DQN", "@DQN"))
    result = report("--baseline", "PPO", "--csv", "out/results.csv")
    table = {(row["env"], row["settings"], row["statistic"], row["score"]): row for row in rows("out/results.csv")}
    for row, figure in [
        (table["Large", "'@DQN", "difference", "best_on_new_seeds"], result["groups"][0]["difference"]),
        (table["", "PPO", "interquartile_mean", "best_on_new_seeds"], result["methods"][1]["interquartile_mean"]),
    ]:
        assert [float(row[name]) for name in ("value", "low", "high")] == [figure["value"], *figure["interval"]]
    assert table["'=1+1", "PPO", "mean", "final"]["value"] == "1.5"
    assert table["Large", "PPO", "mean", "final"]["value"] == "-700.0"


def test_a_password_that_an_earlier_release_stored_reaches_no_output(report):
    for seed in (0, 1):
        stored("a", seed, config={"uri": f"db://me:hunter_2{seed}@host{seed}", "password": f"open_sesame{seed}"})
    printed = json.dumps(report("--csv", "results.csv", "--latex", "results.tex"))
    for text in (printed, Path("results.csv").read_text(), Path("results.tex").read_text()):
        assert "host1" in text and "hunter" not in text and "sesame" not in text


def awkward_latex(report):
    for env in ("[Small]", "*Large\n"):
        sweep(f"a{len(env)}{env[1]}", [-3, -2], env=env, config={"note": AWKWARD})
        sweep(f"b{len(env)}{env[1]}", [1, 2], env=env, config={"note": "plain"})
    report("--baseline", "note=plain", "--latex", "results.tex")
    return Path("results.tex").read_text()


def test_users_text_stays_text_in_latex(report):
    text = awkward_latex(report)
    assert r"a\_b 5\% \$x\$ \& \#1 \{y\} \textasciitilde{}z\textasciicircum{} \textbackslash{}input" in text
    assert "\n{[}Small{]} & " in text and "$-$2.5 (" in text and text.count(r"\begin{tabular}") == 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.slow
def test_the_latex_compiles(report):
    awkward_latex(report)
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{results}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], check=True, stdin=subprocess.DEVNULL)
    assert Path("paper.pdf").exists()


@pytest.mark.parametrize(
    ("options", "words", "ends"),
    [((), "lowest to highest seed", (1, 3)), (("--band", "interval"), "95% t interval", (-0.4841, 4.4841))],
)
def test_the_picture_says_what_its_band_is(monkeypatch, options, words, ends):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    *_, longest = sweep("a", [1, 2, 3])
    with (longest / "metrics.csv").open("a") as file:
        file.write("\n30,9,50,50")
    main(["report", "runs", *options])
    (axes,) = figures[0].axes
    heights = axes.collections[0].get_paths()[0].vertices
    assert words in figures[0].get_supxlabel() and "Dotted" in figures[0].get_supxlabel()
    assert heights[:, 0].max() == 20  # Past that, only one seed has a value.
    at_end = heights[heights[:, 0] == 20, 1]
    assert (at_end.min(), at_end.max()) == pytest.approx(ends, abs=1e-3)


def test_a_buffer_is_stored_by_its_public_name_and_labelled_briefly(report):
    brief = {"batches": 1, "factory": q_network, "evaluation": {"episodes": 0, "final_episodes": 0}}
    support.run("runs/a", algorithm=DQN, **brief)
    support.run("runs/b", algorithm=partial(DQN, buffer=PrioritizedBuffer), **brief)
    assert "training.algorithms" not in Path("runs/b/run.json").read_text()
    assert [group["label"] for group in report()["groups"]] == [
        "DQN algo.buffer=(unset)",
        "DQN algo.buffer=PrioritizedBuffer",
    ]
