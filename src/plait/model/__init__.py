"""`Model`: loading, tracing, running and saving a function of named tensors, with its weights."""
