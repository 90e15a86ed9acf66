"""The functions through which torch opens files in C++, out of Python's sight."""

from typing import NamedTuple

import torch


class FileFunction(NamedTuple):
    """The attribute `name` of `owner` takes a path at `position`."""

    owner: object
    name: str
    position: int
    writes: bool


FILE_FUNCTIONS = [
    FileFunction(torch._C, "PyTorchFileWriter", 0, writes=True),
    FileFunction(torch._C, "PyTorchFileReader", 0, writes=False),
    FileFunction(torch._C, "import_ir_module", 1, writes=False),
    FileFunction(torch.UntypedStorage, "from_file", 0, writes=False),
    FileFunction(torch._C.ScriptModule, "save", 1, writes=True),
    FileFunction(torch._C.ScriptModule, "_save_for_mobile", 1, writes=True),
    FileFunction(torch._C.ScriptFunction, "save", 1, writes=True),
]
