"""The torch engine's fast path on a CUDA GPU: Triton kernels over fixed-size layouts, replayed as graphs."""
