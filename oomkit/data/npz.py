"""Reading `.npz` files without running pickles, and without trusting the sizes that they declare."""

import math
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from oomkit.data.text import open_bytes
from oomkit.support.messages import InputError
from oomkit.support.system import free_memory
from oomkit.support.units import format_bytes

_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, SyntaxError, TokenError)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Return the file's arrays by name, unless they would not fit the free memory."""
    with open_bytes(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
                size = sum(member.file_size for member in members)
                if size > free_memory():
                    raise InputError(f"{path} unpacks to {format_bytes(size)}, which is more than the free memory.")
                return {member.filename.removesuffix(".npy"): _read(archive, member, path) for member in members}
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"{path} is no readable .npz file ({error}). Save it again.") from None


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> np.ndarray:
    """Read one array, once its header has been checked. NumPy allocates whatever shape a header declares."""
    with archive.open(member) as file:
        version = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(f"{path}: {member.filename} holds pickled Python objects. Save arrays of numbers or text.")
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} declares the shape {shape}, but is shorter")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
