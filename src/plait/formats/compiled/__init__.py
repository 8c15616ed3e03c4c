"""Compiled files: machine code and packed weights, which run without the compiler. docs/serving.md has the format."""
