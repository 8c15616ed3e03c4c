"""The disk cache of imported models and compiled plans. It is always safe to delete."""
