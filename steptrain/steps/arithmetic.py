"""Portable arithmetic: the settings that make every x86-64 CPU with AVX2 run the same kernels.

The libraries read them when they load, so a process has one kind of arithmetic for its whole life.
"""

PORTABLE_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_CBWR": "COMPATIBLE",
    # NumPy's names for AVX-512, before and since 2.4. It ignores those that it does not know.
    "NPY_DISABLE_CPU_FEATURES": "AVX512F AVX512CD AVX512_SKX AVX512_CLX AVX512_CNL AVX512_ICL AVX512_SPR X86_V4",
    "OPENBLAS_CORETYPE": "Haswell",
}
