"""From a graph and a call to native code. `jit`, models, streams and C libraries all come this way."""
