"""Stands in for CuPy where there is no GPU. It builds a kernel's very source for the host with g++,
and runs its threads one after another."""

import ctypes
import math
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

PRELUDE = """
#include <bit>
#include <cmath>
#define __global__
#define __launch_bounds__(threads, blocks)
#define __longlong_as_double(x) std::bit_cast<double>((long long) (x))
#define __double_as_longlong(x) std::bit_cast<long long>((double) (x))
// As on a GPU, these read and write only the upper half of a float, and take a subnormal one as 0.
static double upper_half(double x) {
  if (std::fpclassify(x) == FP_SUBNORMAL) return 0 * x;
  return __longlong_as_double(__double_as_longlong(x) >> 32 << 32);
}
static double estimate_reciprocal(double x) { return upper_half(1 / upper_half(x)); }
static double estimate_inverse_root(double x) { return upper_half(1 / sqrt(upper_half(x))); }
static struct { unsigned x; } blockIdx, threadIdx;
extern "C" void set_thread(unsigned block, unsigned thread) {
  blockIdx.x = block;
  threadIdx.x = thread;
}
"""


class ndarray:
    """As on a GPU, it cannot be used as one of NumPy's."""

    def __init__(self, values):
        self._values = values
        self.ndim, self.shape, self.dtype = values.ndim, values.shape, values.dtype
        self.flags = values.flags

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        return ndarray(self._values[index])

    def transpose(self, *axes):
        return ndarray(self._values.transpose(*axes))

    def reshape(self, *shape):
        return ndarray(self._values.reshape(*shape))

    def __setitem__(self, index, other):
        self._values[index] = other._values


def asarray(values):
    return values if isinstance(values, ndarray) else ndarray(np.array(values))


def asnumpy(array):
    return array._values.copy()


def zeros(shape):
    if (size := 8 * math.prod(shape)) > 8 * 10**10:
        raise MemoryError(f"Out of memory allocating {size:,} bytes")
    return ndarray(np.zeros(shape))


def _as_c(argument):
    if isinstance(argument, ndarray):
        return ctypes.c_void_p(argument._values.ctypes.data)
    return {np.int64: ctypes.c_longlong, np.float64: ctypes.c_double}[type(argument)](argument)


class RawKernel:
    def __init__(self, code, name):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "kernel.so")
            command = [
                "g++",
                "-std=c++20",
                "-O1",
                "-shared",
                "-fPIC",
                "-x",
                "c++",
                "-o",
                library,
                "-",
            ]
            subprocess.run(command, input=PRELUDE + code, text=True, check=True)
            self._library = ctypes.CDLL(str(library))
        self._function = getattr(self._library, name)

    def __call__(self, grid, block, arguments):
        arguments_in_c = list(map(_as_c, arguments))
        for place in np.ndindex(*grid, *block):
            self._library.set_thread(*place)
            self._function(*arguments_in_c)


cuda = SimpleNamespace(
    runtime=SimpleNamespace(getDeviceCount=lambda: 1, memGetInfo=lambda: (10**9, 8 * 10**10)),
    get_current_stream=lambda: SimpleNamespace(synchronize=lambda: None),
)
