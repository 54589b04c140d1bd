"""Writing the greedy policy as a file that runs without rollspec."""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..collectors import PolicyRunner
from ..common.files import new_output
from ..common.imports import require
from ..specs import EnvSpecs

Exported = Callable[[Sequence[Any]], list[Any]]  # from the module's inputs to its outputs, as flat arrays


def export_policy(policy: Any, specs: EnvSpecs, path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Write the greedy policy as an `.onnx` or a `.pt2` file, and return the names of its `inputs` and `outputs`.

    It takes any number of observations as the env gives them, and gives actions as the env takes them. Recurrent
    state is an input and an output, and is zeros at an episode's start. The file is kept only if it acts as the
    policy does on random observations.

    Raises:
        ValueError: The policy cannot be exported, or the file would act otherwise.
        FileExistsError: The file is there already.
    """
    if (write := _WRITERS.get((path := Path(path)).suffix.lower())) is None:
        raise ValueError(f"a policy is exported as an .onnx or a .pt2 file, not as {path.name}")
    if not isinstance(policy, torch.nn.Module):
        raise ValueError(f"only a torch module can be exported, and this policy is a {type(policy).__name__}")
    if getattr(policy, "env_statistics", None):
        warnings.warn(
            "the file takes observations after the env's VecNormV2, whose statistics are in policy.env_statistics. For "
            "a file that normalises by itself, train with normalize_observations in its place.",
            stacklevel=2,
        )
    for package in ("onnxscript", "onnxruntime") if write is _write_onnx else ():
        require(package, 'pip install "rollspec[onnx]"')
    with new_output(path) as partial, torch.random.fork_rng(devices=[]):
        runner = PolicyRunner(copy.deepcopy(policy).cpu().eval(), specs, seed=0)
        module, rng = runner.as_module().eval(), np.random.default_rng(0)
        try:
            with _quietly():
                inputs, shapes = module.example(3, rng)[2], torch.export.ShapesCollection()
                for tensor in _flat(inputs):
                    shapes[tensor] = {0: torch.export.Dim.AUTO}
                program = torch.export.export(
                    module, inputs, dynamic_shapes=shapes.dynamic_shapes(module, inputs), strict=False
                )
                problem: str | None = "its code fixes the batch size, as TorchRL's LSTMModule and GRUModule do"
                if program.range_constraints:
                    problem = _difference(write(program, module, partial), module, runner, rng)
        except OSError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
        if problem:
            raise ValueError(f"this policy cannot be exported as {path.suffix}: {problem}")
    return {"inputs": module.input_names, "outputs": module.output_names}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters print whole graphs, and notes on packages that we do not use."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _flat(value: Any) -> list[Any]:
    if isinstance(value, Mapping | tuple | list):
        return [leaf for item in (value.values() if isinstance(value, Mapping) else value) for leaf in _flat(item)]
    return [value]


def _write_pt2(program: Any, module: Any, path: Path) -> Exported:
    with path.open("w+b") as file:
        torch.export.save(program, file)
        file.seek(0)
        loaded = torch.export.load(file).module()
    return lambda inputs: [tensor.numpy(force=True) for tensor in _flat(loaded(*inputs))]


def _write_onnx(program: Any, module: Any, path: Path) -> Exported:
    import onnxruntime

    names = {"input_names": module.input_names, "output_names": module.output_names}
    exported: Any = torch.onnx.export(program, dynamo=True, verbose=False, **names)
    exported.save(path, external_data=False)
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(
        None, dict(zip(module.input_names, (t.numpy() for t in _flat(inputs)), strict=True))
    )


_WRITERS = {".onnx": _write_onnx, ".pt2": _write_pt2}


def _difference(exported: Exported, module: Any, runner: PolicyRunner, rng: np.random.Generator) -> str | None:
    """Over a few steps, in each of which the file is given the state that it last returned."""
    for size in (1, 8):
        runner.reset()
        state: list[Any] = []
        for _ in range(4):
            observations, mask, inputs = module.example(size, rng)
            actions = _flat(runner.act(observations, action_mask=mask))
            outputs = exported([*inputs[: len(inputs) - len(state)], *state])
            state = [torch.from_numpy(array) for array in outputs[len(actions) :]]
            for name, expected, found in zip(module.output_names, actions, outputs, strict=False):
                tolerance = 1e-4 * abs(expected).max() if expected.dtype.kind == "f" else 0
                if (found.shape, found.dtype) != (expected.shape, expected.dtype) or not np.allclose(
                    found, expected, 0, tolerance
                ):
                    return (
                        f"the file's {name} differs from the policy's. Is it random, or does it keep state in Python?"
                    )
    return None
