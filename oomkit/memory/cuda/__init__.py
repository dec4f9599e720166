"""A model of a CUDA card: its kernels' memory, its allocator, and a pretended device on which a program meets them."""
