"""Writing the greedy policy as a file that runs without rollspec, for users and for `rollspec export`."""

from __future__ import annotations

import contextlib
import copy
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram

from ..collectors import PolicyRunner
from ..common.files import new_output
from ..common.imports import require
from ..common.internals.operators import tree_leaves
from ..common.transform_statistics import statistics_of
from ..specs import EnvSpecs

# Runs a written file: from the inputs, nested as the module takes them, to a flat list of the outputs.
RunFile = Callable[[Sequence[Any]], list[NDArray[Any]]]

_TRACED_BATCH_SIZE = 3
_CHECKED_BATCH_SIZES = (1, 8)
_CHECKED_STEPS = 4


def export_policy(policy: Any, specs: EnvSpecs, path: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Write the greedy policy as an `.onnx` or a `.pt2` file, and return the names of its `inputs` and `outputs`.

    It takes any number of observations as the env gives them, and gives actions as the env takes them. Recurrent
    state is an input and an output, and is zeros at an episode's start. The file is kept only if it acts as the
    policy does on random observations.

    Raises:
        ValueError: The policy cannot be exported, or the file would act otherwise.
        FileExistsError: The file is there already.
    """
    path = Path(path)
    if path.suffix.lower() not in (".onnx", ".pt2"):
        raise ValueError(f"a policy is exported as an .onnx or a .pt2 file, not as {path.name}")
    if not isinstance(policy, torch.nn.Module):
        raise ValueError(f"only a torch module can be exported, and this policy is a {type(policy).__name__}")
    if statistics_of(policy):
        warnings.warn(
            "the file takes observations after the env's VecNormV2, whose statistics are in policy.env_statistics. For "
            "a file that normalises by itself, train with normalize_observations in its place.",
            stacklevel=2,
        )
    as_onnx = path.suffix.lower() == ".onnx"
    if as_onnx:
        require("onnxscript", 'pip install "rollspec[onnx]"')
        require("onnxruntime", 'pip install "rollspec[onnx]"')

    with new_output(path) as scratch_path, torch.random.fork_rng(devices=[]):
        exporter = _Exporter(policy, specs)
        try:
            with _quietly():
                problem = exporter.write_and_check(scratch_path, as_onnx)
        except OSError:
            raise
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            problem = f"{type(error).__name__}: {first_line}"
        if problem is not None:
            raise ValueError(f"this policy cannot be exported as {path.suffix}: {problem}")
    return {"inputs": exporter.input_names, "outputs": exporter.output_names}


class _Exporter:
    """Traces a copy of the policy, writes it, and compares the file with a runner of that copy."""

    def __init__(self, policy: torch.nn.Module, specs: EnvSpecs) -> None:
        self._runner = PolicyRunner(copy.deepcopy(policy).cpu().eval(), specs, seed=0)
        self._module = self._runner.as_module().eval()
        self._rng = np.random.default_rng(0)
        self.input_names: list[str] = self._module.input_names
        self.output_names: list[str] = self._module.output_names

    def write_and_check(self, path: Path, as_onnx: bool) -> str | None:
        """Return why the file is not to be kept, or None if it acts as the policy does."""
        program = self._trace()
        if not program.range_constraints:
            return "its code fixes the batch size, as TorchRL's LSTMModule and GRUModule do"
        run_file = self._write_onnx(program, path) if as_onnx else self._write_pt2(program, path)
        for batch_size in _CHECKED_BATCH_SIZES:
            name = self._first_different_output(run_file, batch_size)
            if name is not None:
                return f"the file's {name} differs from the policy's. Is it random, or does it keep state in Python?"
        return None

    def _trace(self) -> ExportedProgram:
        """The first dimension of every input is left free, if the policy's code allows that."""
        _, _, inputs = self._module.example(_TRACED_BATCH_SIZE, self._rng)
        shapes = torch.export.ShapesCollection()
        for tensor in tree_leaves(inputs):
            shapes[tensor] = {0: torch.export.Dim.AUTO}
        dynamic_shapes = shapes.dynamic_shapes(self._module, inputs)
        return torch.export.export(self._module, inputs, dynamic_shapes=dynamic_shapes, strict=False)

    def _write_pt2(self, program: ExportedProgram, path: Path) -> RunFile:
        _remove_source_paths(program)
        content = io.BytesIO()  # Torch's own writer aborts the process if a write to a file fails.
        torch.export.save(program, content)
        path.write_bytes(content.getbuffer())
        with path.open("rb") as file:
            loaded = torch.export.load(file).module()

        def run_file(inputs: Sequence[Any]) -> list[NDArray[Any]]:
            return [tensor.numpy(force=True) for tensor in tree_leaves(loaded(*inputs))]

        return run_file

    def _write_onnx(self, program: ExportedProgram, path: Path) -> RunFile:
        import onnxruntime
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass

        onnx_program = torch.onnx.export(
            program, dynamo=True, verbose=False, input_names=self.input_names, output_names=self.output_names
        )
        assert onnx_program is not None
        ClearMetadataAndDocStringPass()(onnx_program.model)  # Each node has the paths of its source files.
        onnx_program.save(path, external_data=False)
        session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])

        def run_file(inputs: Sequence[Any]) -> list[NDArray[Any]]:
            arrays = [tensor.numpy() for tensor in tree_leaves(inputs)]
            return list(session.run(None, dict(zip(self.input_names, arrays, strict=True))))

        return run_file

    def _first_different_output(self, run_file: RunFile, batch_size: int) -> str | None:
        """Compare the actions over a few steps, in each of which the file is given the state that it last returned."""
        self._runner.reset()
        state: list[torch.Tensor] = []
        for _ in range(_CHECKED_STEPS):
            observations, mask, inputs = self._module.example(batch_size, self._rng)
            actions = tree_leaves(self._runner.act(observations, action_mask=mask))

            # The state comes last among both the inputs and the outputs. An example's own state is zeros.
            other_inputs = inputs[: len(inputs) - len(state)]
            outputs = run_file([*other_inputs, *state])
            state = [torch.from_numpy(array) for array in outputs[len(actions) :]]

            for name, expected, found in zip(self.output_names, actions, outputs, strict=False):
                if not _is_close(found, expected):
                    return name
        return None


def _remove_source_paths(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)


def _is_close(found: NDArray[Any], expected: NDArray[Any]) -> bool:
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    tolerance = 1e-4 * abs(expected).max() if expected.dtype.kind == "f" else 0
    return np.allclose(found, expected, rtol=0, atol=tolerance)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters print whole graphs, and notes on packages that we do not use."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
