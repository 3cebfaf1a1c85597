"""Kernels: Python functions that are traced once, and then compiled for a CPU or a GPU.

A kernel is written with `values`, `memory` and `control`. Running it computes nothing. It records a
`program`, which `llvm` writes out for the CPU and `cuda` for the GPU. Plain Python in a kernel,
such as an `if` on an option or a call of a method, happens during the trace and costs nothing
later.

A *wide* value has several *lanes*, each of which holds one number, and an operation acts on all of
them at once. On a CPU they fill a vector register, and on a GPU each is a thread. Nothing is
reordered or fused unless the kernel says `fma`, so on a CPU a lane's result depends on that lane
alone.
"""
