"""All that knows CPython, LLVM, Linux or CUDA, and the memory that compiled code shares."""
