"""The configuration of a group that was given none."""

import os
import warnings
from dataclasses import replace
from typing import Any

from hpccoll.config.collective import FIELD_NAMES, CollectiveConfig, convert_field
from hpccoll.config.files import naming_source
from hpccoll.config.values import find_name, is_misspelling, nearest_name
from hpccoll.errors import ConfigError

TRACE_VARIABLE = "HPCCOLL_TRACE"
_PREFIX = "HPCCOLL_"
_FILE_NAME = "config"
_NAMES = (_FILE_NAME, *FIELD_NAMES)
_QUOTES = ("'", '"')


def config_from_environment(*, with_layout: bool) -> CollectiveConfig:
    """Read the file in HPCCOLL_CONFIG, then the HPCCOLL_<FIELD> variables on top of it.

    A layout describes the whole job, so a group over other ranks passes `with_layout=False`.
    """
    variables = _find_variables()

    config = CollectiveConfig()
    file_variable = variables.pop(_FILE_NAME, None)
    if file_variable is not None:
        with naming_source(file_variable):
            config = CollectiveConfig.load(_value_of(file_variable))

    overrides: dict[str, Any] = {}
    for name, variable in variables.items():
        with naming_source(variable):
            overrides[name] = convert_field(name, _value_of(variable))
    if not with_layout:
        overrides.update(num_devices=None, num_nodes=None)
    return replace(config, **overrides)


def trace_directory() -> str:
    """Return where to record calls, or "". It is no field, since ranks need not agree on it."""
    return _value_of(TRACE_VARIABLE) if TRACE_VARIABLE in os.environ else ""


def _find_variables() -> dict[str, str]:
    """Return the variable that sets each name, for the names that are set."""
    variables: dict[str, str] = {}
    for variable in sorted(os.environ):
        if not variable.upper().startswith(_PREFIX) or not _value_of(variable):
            continue
        typed = variable[len(_PREFIX) :]
        name = find_name(typed, _NAMES)
        if name is None:
            _warn_if_misspelt(variable, typed)
        elif name in variables:
            raise ConfigError(f"{name} is set twice, by {variables[name]} and by {variable}")
        else:
            variables[name] = variable
    return variables


def _value_of(variable: str) -> str:
    # Env files and job scripts pass on quotes, spaces and carriage returns that a shell drops.
    text = os.environ[variable].strip()
    if text.startswith(_QUOTES) and text.endswith(text[0]):
        return text[1:-1].strip()
    return text


def _warn_if_misspelt(variable: str, typed: str) -> None:
    # Other variables share the prefix: HPCCOLL_CACHE_DIR, say, or a site's HPCCOLL_ROOT.
    nearest = nearest_name(typed, (*_NAMES, TRACE_VARIABLE.removeprefix(_PREFIX)))
    if variable != TRACE_VARIABLE and is_misspelling(typed, nearest):
        message = f"{variable} is ignored; did you mean {_PREFIX}{nearest.upper()}?"
        warnings.warn(message, stacklevel=1)
