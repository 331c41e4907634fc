"""The kernels that process every row, with one `Backend` for each kind of device."""
