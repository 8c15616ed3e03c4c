"""A small language over LLVM IR: loops, vectors, vector maths and targets. It knows no graph."""
