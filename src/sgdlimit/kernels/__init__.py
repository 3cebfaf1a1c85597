"""Kernels: Python functions that are traced once, and then compiled for a CPU or a GPU.

A kernel is written with the values, loops and arrays of `primitives`. Running it computes nothing:
`tracing` records what it does as a `program`. `llvm` writes that out for the CPU, and `cpu`
compiles and calls it. `cuda` and `gpu` do the same for a GPU. Ordinary Python in a kernel, such as
an `if` on an option or a call of a method, happens during the trace and costs nothing later.
`special`, `random` and `linear_algebra` are libraries for kernels, and `lanes` lays out NumPy's
arrays for them.

A *wide* value has several *lanes*, each of which holds one number, and an operation acts on all of
them at once. On a CPU they fill a vector register, and on a GPU each is a thread. Nothing is
reordered or fused unless the kernel says `fma`, so on a CPU a lane's rounding does not depend on
the other lanes or on their number.
"""
