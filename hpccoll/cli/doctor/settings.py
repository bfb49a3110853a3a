"""The config that the environment gives, and the compile cache. Neither needs MPI."""

import tempfile
import warnings
from typing import NamedTuple

from hpccoll.cli.doctor.findings import Finding, Findings, failure, ok, warning
from hpccoll.config import CollectiveConfig
from hpccoll.config.environment import config_from_environment
from hpccoll.errors import ConfigError
from hpccoll_kernels import cache_folder, store


class Reading(NamedTuple):
    config: CollectiveConfig | None
    findings: list[Finding]


def read_config() -> Reading:
    config = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            config = config_from_environment(with_layout=True)
        except ConfigError as error:
            verdict = failure(str(error), "Correct that setting, or remove it.")
        else:
            verdict = ok(_changes(config, CollectiveConfig()) or "the defaults")
    doubts = [warning(str(doubt.message), "Rename it, or unset it.") for doubt in caught]
    return Reading(config, [verdict, *doubts])


def disagreement(own: CollectiveConfig, first: CollectiveConfig) -> Finding:
    return failure(
        f"{_changes(own, first)}, but rank 0 has {_changes(first, own)}",
        "Give all ranks the same HPCCOLL_ variables and file. Open MPI's mpiexec passes a "
        "variable to other nodes only with -x NAME.",
    )


def _changes(config: CollectiveConfig, base: CollectiveConfig) -> str:
    usual = base.to_dict()
    fields = config.to_dict().items()
    return ", ".join(f"{name}={value}" for name, value in fields if value != usual[name])


def check_cache() -> Findings:
    folder = store.directory()
    try:
        # Permissions alone would not show a full disk or an exhausted quota.
        with cache_folder.opened(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"hpccoll")
    except cache_folder.UntrustedError as error:
        yield warning(f"{error}, so the cache is not used and every job compiles", store.REMEDY)
    except OSError as error:
        yield warning(
            f"cannot write to {folder} ({error.strerror}), so every rank of every job compiles "
            "what is not yet there",
            f"Set {store.DIRECTORY_VARIABLE} to a folder that you can write to.",
        )
    else:
        yield ok(f"{folder}, writable")
