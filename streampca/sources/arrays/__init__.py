"""N-dimensional arrays: in memory, on a device, in .npy files, and stored in chunks."""
