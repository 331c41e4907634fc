"""Generating, compiling and caching machine code with llvmlite, which is imported on first use."""
