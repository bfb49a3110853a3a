"""Makes new arrays of the same library as the user's."""

import importlib
from typing import Any

import numpy as np

from hpccoll.arrays.buffer import Buffer, Template
from hpccoll.arrays.dtypes import native
from hpccoll.arrays.libraries import is_tensor


def template_of(array: object, buffer: Buffer) -> Template:
    return Template(buffer.shape, native(buffer.dtype), is_tensor(array), buffer.on_device)


def new_host_array(template: Template) -> Any:
    return (
        new_tensor(template, "cpu")
        if template.is_torch
        else np.empty(template.shape, template.dtype)
    )


def new_tensor(template: Template, device: str) -> Any:
    torch = importlib.import_module("torch")
    return torch.empty(template.shape, dtype=getattr(torch, template.dtype.name), device=device)
