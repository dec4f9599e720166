"""fix.py's sums, compiled: by Numba for the CPU, and by Triton for CUDA. Both recipes use them."""
