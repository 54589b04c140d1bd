"""No secret is in any file that rollspec writes, and what was left out is asked for by name."""

import ast
import json
import os
from functools import partial
from pathlib import Path

import pytest
import torch
import toy_envs
from support import ROOT, At, make, rows, run, take

from rollspec.cli import main
from rollspec.collectors import Replay, VectorEnv, record_replays
from rollspec.policies import actor_critic
from rollspec.specs import EnvRecipe, SpecRegistry
from rollspec.training import PPO, load_policy, train

URI = "sim://me:s3cr3t-typed@host"
TOKEN = "s3cr3t-variable"
RECIPE = EnvRecipe("toy_envs:Remote", kwargs={"uri": URI})
SHORT = ["total_frames=16", "collector.num_envs=2", "collector.frames_per_batch=16", "collector.num_workers=0"]
SHORT += ["algo.epochs=1", "algo.minibatch_size=16", "eval.episodes=1", "eval.final_episodes=1", "progress=false"]


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("SIM_TOKEN", TOKEN)


def assert_no_secret_in(*patterns):
    """It reads every file of the test's folder. The patterns show that the writers in question have run."""
    assert [pattern for pattern in patterns if not list(Path().glob(pattern))] == []
    assert [path for path in Path().rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []


@pytest.mark.slow
def test_no_file_of_a_sweep_or_of_the_commands_after_it_holds_a_secret(monkeypatch, capfd):
    env = ["env.id=toy_envs:Remote", f"+env.kwargs.uri='{URI}'", "+collector.reset_options.token=${oc.env:SIM_TOKEN}"]
    others = ["+eval.env_attrs.session=${oc.env:SIM_TOKEN}", "episode_keys=[uri]", "replays.count=1", "seed=0,1"]
    logger = ["logger=tensorboard"]
    note = "+env.environ={TRACKER:'https://s3cr3t-user@host',DB_PASSWORD:s3cr3t-named}"
    main(["train", "-m", *SHORT, *env, *others, *logger, note, "hydra.sweep.dir=runs", "hydra/job_logging=default"])
    assert rows("runs/0/episodes.csv")[0]["uri"] == "sim://me:${ROLLSPEC_PASSWORD}@host"
    assert "sim://me:${oc.env:ROLLSPEC_PASSWORD}@host" in Path("runs/0/.hydra/config.yaml").read_text()

    main(["export", "runs/0", "-o", "policy.pt2"])  # These two need no secret.
    main(["report", "runs", "-o", "report.svg"])
    replay = str(next(Path("runs/0/replays").glob("*[0-9].json")))
    commands = [["replay", replay], ["eval", "runs/0", "--episodes", "1", "--replays", "played"]]
    commands += [
        ["collect", "runs/0", "--episodes", "1", "-o", "data-v0"],
        ["train", "resume=runs/0", "total_frames=32"],
    ]
    for command in commands:
        with pytest.raises(SystemExit) as refusal:
            main(command)
        said = capfd.readouterr()
        assert "Set the environment variable ROLLSPEC_PASSWORD" in f"{refusal.value} {said.err}"
        assert "s3cr3t" not in said.out + said.err
    for suffix, secret in {"": "s3cr3t-typed", "_2": "s3cr3t-user", "_3": "s3cr3t-named"}.items():
        monkeypatch.setenv(f"ROLLSPEC_PASSWORD{suffix}", secret)
    for command in commands:
        main(command)
    main(["specs", "--export", "specs.json"])

    of_a_run = ["run.json", "summary.json", "checkpoints/*.pt", ".hydra/*", "*.log", "tensorboard/*", "replays/*.log"]
    of_commands = ["cache/*.json", "specs.json", "played/*", "data-v0/data/*", "policy.pt2", "report.svg"]
    assert_no_secret_in("runs/multirun.yaml", *(f"runs/1/{name}" for name in of_a_run), *of_commands)


def test_hydras_own_copy_of_a_config_holds_no_secret():
    env = ["env.id=toy_envs:Remote", f"+env.kwargs.uri='{URI}'", "replays.count=0"]
    main(["train", *SHORT, *env, "hydra.run.dir=run", "hydra.output_subdir=mine"])
    assert_no_secret_in("run/mine/config.yaml", "run/mine/hydra.yaml", "run/mine/overrides.yaml")


def test_a_run_from_python_keeps_what_was_set_or_tuned_out_of_its_files_and_resumes_with_it(monkeypatch):
    tuned = "sim://me:s3cr3t-tuned@other"
    edit = At(32, lambda: Path("run/tuning.yaml").write_text(f"env.session: {tuned}"))
    options = {"env": RECIPE, "config": {"tracking": URI}, "replays": {"count": 0}}
    run(batches=2, callbacks=[edit], **options)
    Path("run/tuning.yaml").unlink()  # The user's own.
    assert rows("run/tuning.csv")[0]["value"] == "sim://me:${ROLLSPEC_PASSWORD_2}@other"
    assert load_policy("run")
    with pytest.raises(ValueError, match="Set the environment variable ROLLSPEC_PASSWORD_2"):
        run(batches=3, resume=True, **options)

    monkeypatch.setenv("ROLLSPEC_PASSWORD_2", "s3cr3t-tuned")
    sessions = []

    class Reader:
        def after_update(self, progress, metrics):
            sessions.extend(progress.collector.get_env_attr("session"))

    with pytest.warns(UserWarning, match="live edits still hold"):
        run(batches=3, resume=True, callbacks=[Reader()], **options)
    assert set(sessions) == {tuned}
    assert_no_secret_in("run/checkpoints/*.pt", "run/tuning.csv")


def test_a_program_that_sets_its_password_again_resumes_with_no_variable():
    options = {"evaluation": {"episodes": 0, "final_episodes": 0}, "replays": {"count": 0}, "progress": False}
    for frames in (8, 16):
        with make(RECIPE, policy_factory=actor_critic, num_workers=0, num_envs=2, steps=4, total_frames=frames) as envs:
            envs.set_env_attr("session", "sim://me:s3cr3t-set@other")
            summary = train(envs, partial(PPO, epochs=1, compile=False), "run", resume=frames > 8, **options)
            envs.load_state_dict(envs.state_dict())
    assert summary["frames"] == 16
    assert_no_secret_in("run/checkpoints/*.pt")


@pytest.mark.slow
def test_a_video_is_rendered_with_a_typed_password():
    run(env=RECIPE, batches=1, replays={"count": 1, "video": True})
    assert_no_secret_in("run/replays/*.gif")


def test_a_replay_is_played_with_its_secrets_or_not_at_all(monkeypatch):
    given = {"reset_options": {"token": TOKEN}, "env_attrs": {"session": ("as", TOKEN)}}
    path, _ = record_replays(RECIPE, None, "replays", episodes=1, **given)
    assert_no_secret_in("replays/*.json", "replays/*.log")
    Replay.read(path).verify(RECIPE)
    monkeypatch.delenv("SIM_TOKEN")
    with pytest.raises(ValueError, match=r"^[^:]*Set the environment variable SIM_TOKEN"):
        Replay.read(path)


@pytest.mark.parametrize("kind", ["collector", "vector env"])
def test_a_saved_state_holds_no_secret_and_loads_with_it(kind, monkeypatch):
    def build():
        return make(RECIPE, num_workers=0, steps=2) if kind == "collector" else VectorEnv(RECIPE, 2, num_workers=0)

    first, second = build(), build()
    if kind == "collector":
        first.set_env_attr("session", TOKEN), take(first)
    else:
        first.reset(seed=0, options={"token": TOKEN}), first.set_attr("session", TOKEN)
    torch.save(first.state_dict(), "state.pt")
    assert_no_secret_in("state.pt")
    monkeypatch.delenv("SIM_TOKEN")
    with pytest.raises(ValueError, match="Set the environment variable SIM_TOKEN"):
        second.load_state_dict(torch.load("state.pt"))
    monkeypatch.setenv("SIM_TOKEN", TOKEN)
    second.load_state_dict(torch.load("state.pt"))
    assert set((second.get_env_attr if kind == "collector" else second.get_attr)("session")) == {TOKEN}
    first.close(), second.close()


def test_the_spec_cache_finds_a_recipe_whose_password_it_has_left_out():
    registry = SpecRegistry()
    registry.register("remote", RECIPE)
    with make("remote", num_workers=0) as collector:
        take(collector)
    registry.export_file("specs.json")
    assert_no_secret_in("cache/*.json", "cache/names/*.json", "specs.json")
    elsewhere = SpecRegistry("elsewhere")
    elsewhere.import_file("specs.json")
    assert registry.lookup(RECIPE) == elsewhere.lookup(RECIPE) == elsewhere.lookup("remote") == collector.specs
    elsewhere.register("remote", RECIPE)
    assert elsewhere.resolve("remote").recipe == RECIPE


def test_specs_stay_whole_even_if_they_spell_a_secret(monkeypatch):
    monkeypatch.setenv("SIM_TOKEN", "123456")
    with make(toy_envs.Worded, num_workers=0) as collector:
        stored = collector.state_dict()["specs"]
    assert os.environ["SIM_TOKEN"] in json.dumps(stored) and stored == collector.specs.to_dict()


# Each call that writes a file without `common/files.py`'s masking, and why no secret gets out there.
OTHER_WRITERS = {
    "cli/jobs/hydra_output.py": {"original_save": "It passes on the user's own call."},
    "cli/reports/plot.py": {"savefig": "Its labels are masked."},
    "collectors/evaluation/dataset.py": {
        "File": "The file is empty.",
        "new": "The env's spec is concealed.",
        "update_metadata": "These are names and versions.",
        "update_episodes": "Text is masked, and options with a secret are left out.",
        "savez": "The file is removed before the dataset appears.",
    },
    "collectors/evaluation/video.py": {"get_writer": "These are pictures."},
    "collectors/processes/system.py": {"mkstemp": "It is shared memory, in a file that has no name."},
    "collectors/ray/checkpoint_copies.py": {"write_bytes": "It copies a run's files."},
    "collectors/ray/cluster.py": {"write_text": "The text is a constant."},
    "specs/probe.py": {"write_bytes": "It is a message to a process, in a private folder that is then removed."},
    "training/algorithms/stored_state.py": {"save": "It writes to memory."},
    "training/export.py": {"save": "These are weights and operations.", "write_bytes": "The same."},
    "training/runs/tables.py": {"atomic_write": "Rows are masked.", "open": "The same.", "copy": "It is the user's."},
}
WRITING_CALLS = {name for calls in OTHER_WRITERS.values() for name in calls} - {"open", "copy", "save", "new"}
WRITING_CALLS |= {"copyfile", "copytree", "copy2", "tofile", "to_csv", "imwrite", "mimsave", "savetxt", "memmap_"}
WRITING_CALLS |= {"savez_compressed", "FileHandler", "NamedTemporaryFile", "mkstemp", "SummaryWriter", "fdopen"}


def writes_a_file(call):
    *owners, name = ast.unparse(call.func).split(".")
    owner = owners[-1] if owners else None
    if name in ("open", "ZipFile"):
        arguments = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
        modes = [argument.value for argument in arguments if isinstance(argument, ast.Constant)]
        return owner == "os" or any(set(str(mode)) <= set("rwaxbt+") and set(mode) & set("wax+") for mode in modes)
    if name == "save":
        return bool(call.args) and owner != "checkpoints"  # That one calls `write_tensors`.
    if name == "write_text":
        return owner is not None  # Without one, it is ours.
    by_module = {
        ("shutil", "copy"),
        ("json", "dump"),
        ("yaml", "safe_dump"),
        ("pickle", "dump"),
        ("storage_class", "new"),
    }
    return name in WRITING_CALLS or (owner, name) in by_module


def writers_in(source):
    calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    return {ast.unparse(call.func).split(".")[-1] for call in calls if writes_a_file(call)}


@pytest.mark.parametrize(
    "line",
    ["path.write_text(x)", "open(path, 'w')", "path.open(mode='ab')", "torch.save(x, path)", "atomic_write(path)"],
)
def test_a_new_writer_would_be_noticed(line):
    assert writers_in(line)


def test_no_writer_bypasses_the_one_way_out():
    """If this fails, write through `common/files.py`. Else mask what you write, and add the call to the table."""
    found = {}
    for folder in ("cli", "collectors", "common", "compat", "envs", "policies", "specs", "training"):
        for path in (ROOT / folder).rglob("*.py"):
            found[path.relative_to(ROOT).as_posix()] = writers_in(path.read_text())
    del found["common/files.py"]
    assert {path: calls for path, calls in found.items() if calls} == {
        path: set(calls) for path, calls in OTHER_WRITERS.items()
    }
