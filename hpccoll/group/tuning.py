"""How a group comes by its tuning file, and which of the file's rules it follows."""

import bisect
import warnings
from collections.abc import Mapping, Sequence

from mpi4py import MPI

from hpccoll.config import CollectiveConfig
from hpccoll.engine.links import Links
from hpccoll.errors import ConfigError
from hpccoll.group import tuning_file
from hpccoll.group.launchers import library_name
from hpccoll.group.selection import AUTO
from hpccoll.group.topology import Topology
from hpccoll.group.tuning_file import Rule, Setting, Tuning
from hpccoll.schedules.hierarchy import TWO_LEVEL_COLLECTIVES


class Table:
    def __init__(self, rules: Mapping[str, Sequence[Rule]]) -> None:
        self._rules = rules

    def look_up(self, collective: str, nbytes: int) -> tuple[Rule | None, int]:
        """Return the rule that covers `nbytes`, if any, and how many start at or below it."""
        rules = self._rules.get(collective, ())
        started = bisect.bisect_right(rules, nbytes, key=lambda rule: rule.from_bytes)
        if not started:
            return None, started
        rule = rules[started - 1]
        return rule if rule.below_bytes is None or nbytes < rule.below_bytes else None, started


def read_together(comm: MPI.Intracomm, path: str) -> Tuning:
    """Collective. One rank reads, so that nodes with different copies cannot choose differently."""
    outcome: Tuning | ConfigError | None = None
    if comm.rank == 0:
        try:
            outcome = tuning_file.load(path)
        except ConfigError as error:
            outcome = error
        except Exception as error:  # the other ranks are waiting to hear
            outcome = ConfigError(f"tuning_file {path}: cannot read the file: {error!r}")
    shared: Tuning | ConfigError = comm.bcast(outcome)
    if isinstance(shared, ConfigError):
        raise shared
    # If only some ranks followed the file, they would cut their messages unlike the others.
    fitting = comm.allreduce(int(library_name() == shared.setting.mpi))
    if fitting in (0, comm.size):
        return shared
    if comm.rank == 0 and library_name() == shared.setting.mpi:  # otherwise it warns of a misfit
        warnings.warn(
            f"tuning_file {path} is passed over: it was made for {shared.setting.mpi}, "
            f"which only {fitting} of the {comm.size} ranks have loaded",
            stacklevel=1,
        )
    return shared._replace(rules={})


def setting_of(topology: Topology, links: Links) -> Setting:
    return Setting(library_name(), tuple(sorted(map(len, topology.nodes))), links.shared_memory)


def table_for(tuning: Tuning, config: CollectiveConfig) -> Table:
    """Leave out the collectives whose algorithms the config decides."""
    scopes = ["local"] if len(tuning.setting.node_sizes) == 1 else ["local", "global"]

    def is_configured(collective: str) -> bool:
        if collective not in TWO_LEVEL_COLLECTIVES:
            return False
        strategies = (getattr(config, f"{scope}_{collective}") for scope in scopes)
        is_named = any(strategy not in (None, AUTO) for strategy in strategies)
        return is_named or config.tree_threshold_bytes is not None

    return Table({name: rules for name, rules in tuning.rules.items() if not is_configured(name)})


def warn_of_misfit(config: CollectiveConfig, measured: Setting, actual: Setting) -> None:
    # A file for the whole job is not expected to fit the groups over parts of it.
    if sum(actual.node_sizes) < sum(measured.node_sizes) == MPI.COMM_WORLD.size:
        return
    warnings.warn(
        f"tuning_file {config.tuning_file} is passed over: it was made for {measured}, "
        f"and this group has {actual}; run `hpccoll tune` again",
        stacklevel=1,  # one place, so that Python shows it once however many groups are made
    )
