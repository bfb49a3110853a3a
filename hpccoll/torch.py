"""torch.distributed on hpccoll. Importing it registers the backend, and starts nothing."""

from hpccoll.interop.torch.setup import group_of, init_process_group, register

__all__ = ["group_of", "init_process_group"]

register()
