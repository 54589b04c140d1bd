"""Reading the user's config files however they were saved, and turning their parts into calls."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import io
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import yaml
from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException, InstantiationException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...common.secrets import SECRET_NAME, TEMPLATE
from ...common.serializable import from_serializable

KEYS = {"env", "collector", "policy", "algo", "logger", "seed", "total_frames", "resume", "threads", "progress"}
KEYS |= {"objective", "checkpoint", "eval", "replays", "trackers", "episode_keys", "callbacks", "python_path"}
KEYS |= {"init_from"}
# A target of the user's may be older than these keys, so they are passed only if they have been changed.
_OPTIONAL: dict[str, Any] = {"reset_options": {}, "in_keys": None, "compile": "auto", "overlap": False}
_OPTIONAL |= {"share_weights": True, "central_critic": False}


def reading_files_as_saved() -> contextlib.AbstractContextManager[Any]:
    """Hydra sees `# @package` only on a file's very first line, and takes the file for another group's without it."""
    (files,) = (kind for kind in Plugins.instance().discover(ConfigSource) if kind.scheme() == "file")  # type: ignore[attr-defined]
    return mock.patch.object(files, "load_config", _load)


def _load(source: Any, config_path: str) -> ConfigResult:
    name = config_path.removesuffix(".yaml")
    path = Path(source.full_path().removeprefix("file://"), f"{name}.yaml")
    raw = path.read_bytes()
    try:
        config = OmegaConf.load(io.BytesIO(raw))
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or str(error)
        tab = " (indent with spaces, not tabs)" * bool(re.search(rb"(?m)^ *\t", raw))
        raise CompactHydraException(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem}{tab}") from None
    header = re.search(rb"^\W*#\s*@\s*package:?\s+([\w.]+)", raw.replace(b"\0", b""), re.MULTILINE)
    package = header[1].decode() if header else "_global_" if name.startswith("experiment/") else None
    return ConfigResult(source.provider, source.full_path(), config, {"package": package})


def check_nothing_is_dropped(raw: Mapping[str, Any], choices: Mapping[str, Any], folders: list[str]) -> None:
    """`raw` is the config before its interpolations are resolved."""
    for group, choice in choices.items():
        name = f"{group}/{choice}.yaml"
        for path in (Path(folder, name) for folder in folders):
            if path.exists() and resources.files("rollspec.conf").joinpath(name).is_file():
                raise ValueError(f"{path} has the name of one of rollspec's configs, which would hide it. Rename it.")
    for key in sorted(raw.keys() - KEYS):
        for close in difflib.get_close_matches(key, KEYS, 1, 0.8):
            raise ValueError(f"there is no config key {key!r}. Did you mean {close}?")
        if not re.search(rf"\$\{{[^}}]*\b{re.escape(key)}\b", str(raw)):
            homes = [f"{part}.{key}" for part in sorted(KEYS) if isinstance(raw.get(part), dict) and key in raw[part]]
            if homes:
                raise ValueError(f"nothing reads the config key {key!r}. Did you mean {' or '.join(homes)}?")
            warnings.warn(f"nothing reads the config key {key!r}, so it is only recorded", stacklevel=1)


def secret_variables(raw: Any, path: str = "") -> Iterator[str]:
    """Those that the config gives to a logger, a callback, or a key that is named as secrets are."""
    if isinstance(raw, dict | list):
        for key, item in raw.items() if isinstance(raw, dict) else enumerate(raw):
            yield from secret_variables(item, f"{path}.{key}")
    elif SECRET_NAME.search(path) or re.match(r"\.(logger|callbacks)\.(?!tracking_uri$|log_dir$|exp_name$)", path):
        yield from () if re.match(r"\.(eval|trackers)\.", path) else re.findall(r"oc\.env:\s*(\w+)", str(raw))


def literal(value: Any) -> Any:
    """Keep text that was already resolved from being read as an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def revealed(value: Any) -> Any:
    if isinstance(value, dict):
        return from_serializable(value) if TEMPLATE in value else {key: revealed(item) for key, item in value.items()}
    return list(map(revealed, value)) if isinstance(value, list) else value


def target(config: Any, where: str) -> Callable[..., Any]:
    """A config with a `_target_` as a partial, its keys checked against the target's arguments."""
    from ...training.callbacks.options import check_flags

    if not isinstance(config, Mapping) or "_target_" not in config:
        raise ValueError(f"{where} needs a `_target_`")
    config = revealed({key: value for key, value in config.items() if _OPTIONAL.get(key, ...) != value})
    try:
        partial: functools.partial[Any] = hydra.utils.instantiate(literal(config), _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ValueError(f"{where}: {str(error).splitlines()[0]} {error.__cause__ or ''}") from None
    parameters = inspect.signature(partial.func).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in partial.keywords.keys() - parameters.keys():
            close = difflib.get_close_matches(key, parameters, 1)
            raise ValueError(
                f"{config['_target_']} takes no {where}.{key}." + "".join(f" Did you mean {c}?" for c in close)
            )
    check_flags(partial.func, partial.keywords, where)
    return partial
