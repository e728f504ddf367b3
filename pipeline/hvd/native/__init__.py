"""The forward pass as machine code, for x86 processors. numba compiles it on first use."""
