"""The backend "hpccoll" of torch.distributed. `hpccoll.torch` has its public names."""

import torch

# torch calls a backend's methods by name, and renames some from one release to the next.
SERVED_RELEASE = "2.13"

if ".".join(torch.__version__.split(".")[:2]) != SERVED_RELEASE:
    raise ImportError(
        f"hpccoll.torch serves torch {SERVED_RELEASE}.x, and this is torch {torch.__version__}: "
        "install hpccoll[torch]"
    )
if not torch.distributed.is_available():
    raise ImportError("hpccoll.torch needs torch.distributed, which this build of torch lacks")
