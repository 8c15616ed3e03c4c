"""Finds the layers of a graph that can be quantised, and builds the graph again with a choice made for each."""
