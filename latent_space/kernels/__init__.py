"""fix.py's sum over all pairs, compiled: by Numba for the CPU, and by Triton for CUDA. Both recipes use it."""
