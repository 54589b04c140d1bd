"""How a run says what its policy was built from, so that the policy can be built again with no env."""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...collectors import MultiSyncCollector, PolicyRunner
from ...common.callables import decode_callables, encode_callables, name_of, unimportable_callables
from ...common.internals.modules import is_hooked
from ...common.origins import FactoryDescription, note_origin, origin_of
from ...common.serializable import from_serializable
from ...common.weights import weights_of
from ...specs import EnvRecipe, EnvSpecs

PolicyFactory = Callable[[EnvSpecs], Any]


class PolicySource(NamedTuple):
    """What `load_policy` builds a run's policy from."""

    factory: FactoryDescription | None  # None if it cannot be imported.
    specs: EnvSpecs  # After fine-tuning these are the first env's, and not those of the run's own.


def describe_factory(factory: Callable[..., Any] | None) -> FactoryDescription | None:
    """None, unless the factory can be imported, or is a partial of one, whose keywords are plain or importable."""
    if factory is None or getattr(factory, "args", None):
        return None
    function = getattr(factory, "func", factory)
    keywords = encode_callables(getattr(factory, "keywords", {}))
    try:
        recipe = EnvRecipe(function, kwargs=keywords)  # A recipe describes any call, whether or not it builds an env.
    except TypeError:
        return None
    described = recipe.to_dict()
    return {"id": described["id"], "kwargs": described["kwargs"]}


def import_factory(description: FactoryDescription) -> PolicyFactory:
    """The reverse of `describe_factory`. Raises `ValueError` if the factory is no longer there."""
    try:
        function = pkgutil.resolve_name(description["id"])
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import this run's policy factory {description['id']}: {error}") from None
    try:
        keywords = decode_callables(from_serializable(description["kwargs"]))
    except ValueError as error:
        raise ValueError(
            f"this run's policy needs code of yours: {error}. Put its module on PYTHONPATH. If it was defined in a "
            "script, which is named __main__, open the run from Python, and give factory= a function that builds the "
            "policy."
        ) from None
    return functools.partial(function, **keywords)


def build_policy(factory: PolicyFactory, specs: EnvSpecs) -> Any:
    """Build a policy whose weights are about to be replaced, and leave torch's random generator as it was."""
    with torch.random.fork_rng(devices=[]):
        policy = factory(specs)
        initialize_and_check(policy, specs)
    note_origin(policy, describe_factory(factory), specs.to_dict())
    return policy


def initialize_and_check(policy: Any, specs: EnvSpecs) -> None:
    """Give any lazy layers their shapes. Raises `SpecMismatchError` if a built-in policy cannot act under the specs."""
    PolicyRunner(policy, specs)  # Its constructor does both.


def source_of_run(description: Mapping[str, Any]) -> PolicySource:
    """The source that a `run.json` names."""
    specs = description.get("policy_specs", description["specs"])
    return PolicySource(description["policy"], EnvSpecs.from_dict(specs))


def source_of_collector(collector: MultiSyncCollector) -> PolicySource:
    """The source of the collector's policy. One that came ready-built counts only if it has not been altered since."""
    if collector.policy_factory is not None:
        warn_unless_loadable(collector.policy_factory)
        return PolicySource(describe_factory(collector.policy_factory), collector.specs)

    factory, stored_specs = origin_of(collector.policy)
    specs = EnvSpecs.from_dict(stored_specs) if stored_specs else collector.specs
    if factory and same_architecture(build_policy(import_factory(factory), specs), collector.policy):
        warn_unless_loadable(import_factory(factory))
        return PolicySource(factory, specs)
    warnings.warn(
        "this policy is not as a factory made it, so only load_policy(run, factory=...) can open the run's "
        "checkpoints. For `rollspec eval` and the like, give the collector an importable policy_factory.",
        stacklevel=5,  # The caller of `train`, in a new run.
    )
    return PolicySource(None, specs)


def warn_unless_loadable(factory: PolicyFactory) -> None:
    """Say now, and not when the run is loaded, that the factory or an option of it exists only in this process."""
    names = [name_of(function) for function in unimportable_callables(factory)]
    encoder = getattr(factory, "keywords", {}).get("encoder")
    if names:
        problem = f"another process cannot import {' or '.join(names)}"
        advice = "Define it at the top level of a module, and not in a script, a notebook or a function."
    elif encoder is not None and describe_factory(factory) is None:
        problem = "the policy's encoder cannot be stored"
        advice = "Give a class or a partial of one, with strings for any keys, and plain data or classes as keywords."
    else:
        return
    warnings.warn(
        f"{problem}, so `rollspec eval` cannot open this run, and load_policy may need factory=. {advice}", stacklevel=2
    )


def same_architecture(policy: Any, other: Any) -> bool:
    """Whether two policies are modules that would act alike if they had the same weights, as far as can be seen."""
    if not isinstance(policy, torch.nn.Module) or not isinstance(other, torch.nn.Module):
        return False
    return _layers(policy) == _layers(other) and _weight_types(policy) == _weight_types(other)


class _Layer(NamedTuple):
    name: str
    kind: type
    is_hooked: bool
    options: dict[str, bool | int | float | str]


def _layers(policy: torch.nn.Module) -> list[_Layer]:
    return [_Layer(name, type(module), is_hooked(module), _options(module)) for name, module in policy.named_modules()]


def _options(module: torch.nn.Module) -> dict[str, bool | int | float | str]:
    """Its public numbers and strings, such as the name of an activation."""
    options = {}
    for name, value in vars(module).items():
        is_option = not name.startswith("_") and name != "training"
        if is_option and isinstance(value, bool | int | float | str):
            options[name] = value
    return options


def _weight_types(policy: torch.nn.Module) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in weights_of(policy).items()}
