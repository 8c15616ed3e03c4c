"""Seeing inside a model: its nodes and their cost, its profile, and where it goes wrong. `plait.debug` is its face."""
