"""The factories' `encoder` option: its forms, and which leaves of an observation go to which of the user's modules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import nn

from ..common.callables import import_callable
from ..common.keys import Key, as_key
from ..specs.leaves import Leaf
from .networks.user_encoder import EncoderChoice, EncoderFactory

# A class or a function that takes a space, or its import path; or a dict of those by the observation's keys.
EncoderOption = EncoderFactory | str | Mapping[str, EncoderFactory | str] | None


def choose_encoders(option: EncoderOption, leaves: Sequence[Leaf]) -> list[EncoderChoice]:
    """Return the user's encoders for these leaves. A key that they lack is passed over, as another agent may have it.

    Raises:
        TypeError: The option has none of its forms.
        ValueError: A path cannot be imported, or two keys name one leaf.
    """
    if option is None or not leaves:
        return []
    if not isinstance(option, Mapping):
        return [EncoderChoice(_as_factory(option), _root_of(leaves), list(leaves))]

    choices = []
    taken: set[Leaf] = set()
    for name, factory in option.items():
        key = _find_key(name, leaves)
        if key is None:
            continue
        under_key = [leaf for leaf in leaves if leaf.key[: len(key)] == key]
        if taken.intersection(under_key):
            raise ValueError(f"encoder has the keys {list(option)}, and {name!r} overlaps with another of them")
        taken.update(under_key)
        choices.append(EncoderChoice(_as_factory(factory), key, under_key))
    # The order of the features must not follow the dict's, which a stored config need not keep.
    return sorted(choices, key=lambda choice: leaves.index(choice.leaves[0]))


def check_encoder_keys(option: EncoderOption, leaves: Sequence[Leaf]) -> None:
    """Raise `ValueError` if the option has a key that names none of the leaves, which are all that a policy reads."""
    if not isinstance(option, Mapping):
        return
    for name in option:
        if _find_key(name, leaves) is None:
            names = list(dict.fromkeys(leaf.name for leaf in leaves))
            raise ValueError(f"encoder has the key {name!r}, but the policy reads only {names}")


def _find_key(name: str | Sequence[str], leaves: Sequence[Leaf]) -> Key | None:
    """Return the batch's key for a name such as `"observation.image"`, or just `"image"`."""
    dotted = str(name) if isinstance(name, int) else ".".join(as_key(name))
    for wanted in (f"observation.{dotted}", dotted):
        for leaf in leaves:
            for length in range(1, len(leaf.key) + 1):
                if ".".join(leaf.key[:length]) == wanted:
                    return leaf.key[:length]
    return None


def _root_of(leaves: Sequence[Leaf]) -> Key:
    """Return where the whole observation is. A TorchRL env's may have several names at the top of the batch."""
    first_names = {leaf.key[:1] for leaf in leaves}
    return first_names.pop() if len(first_names) == 1 else ()


def _as_factory(given: object) -> EncoderFactory:
    if isinstance(given, str):
        try:
            given = import_callable(given)
        except ValueError as error:
            raise ValueError(f"encoder: {error}") from None
    if isinstance(given, nn.Module):
        name = type(given).__name__
        raise TypeError(
            f"encoder is a {name} that is already built. Give a class or a function that takes the space, such as "
            "MyEncoder or partial(MyEncoder, width=64), since a policy may need several, and is built again on loading."
        )
    if not callable(given):
        raise TypeError(f"encoder must be a class that takes a space, its import path, or a dict by key, not {given!r}")
    return given
