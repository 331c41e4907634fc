"""Row and column selection, partitions and the memory budget."""
