"""How a group comes by its tuning file, and which of the file's rules it follows."""

import warnings

from mpi4py import MPI

from hpccoll.bootstrap.launchers import library_name
from hpccoll.bootstrap.topology import Topology
from hpccoll.config import CollectiveConfig
from hpccoll.errors import ConfigError
from hpccoll.planning import tuning_file
from hpccoll.planning.selection import AUTO
from hpccoll.planning.tuning_file import Setting, Table, Tuning
from hpccoll.schedules.hierarchical.levels import TWO_LEVEL_COLLECTIVES
from hpccoll.transport.links import Links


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
