"""Lets all ranks raise together when a manager's settings are bad or differ."""

from dataclasses import asdict
from typing import Any

from hpccoll.errors import ConfigError
from hpccoll.experts.config import check_config, check_params
from hpccoll.group.process_group import ProcessGroup
from hpccoll.native import signals


@signals.deferred
def agree_on_settings(group: ProcessGroup, config: Any, params: Any) -> None:
    """Collective. The group stays usable, whatever is raised."""
    own = _settings_or_refusal(config, params)
    by_rank = group.all_gather_object(own)
    if isinstance(own, Exception):
        raise own
    for peer, theirs in enumerate(by_rank):
        if isinstance(theirs, Exception):
            raise ConfigError(f"rank {peer} has bad settings for its experts: {theirs}")
        differences = [
            f"{name} is {own[name]!r} on rank {group.rank} and {theirs[name]!r} on rank {peer}"
            for name in own
            if name in theirs and own[name] != theirs[name]
        ]
        if differences:
            raise ConfigError(
                f"all ranks need the same settings for their experts, but {'; '.join(differences)}"
            )


def _settings_or_refusal(config: Any, params: Any) -> dict[str, Any] | Exception:
    try:
        check_config(config)
        if params is not None:
            check_params(params)
    except (TypeError, ValueError) as error:
        return error
    if params is None:
        return {**asdict(config), "params": None}
    return {**asdict(config), "params": "given", **asdict(params)}
