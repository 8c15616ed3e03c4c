"""The Python state that a traced function reads and changes: closures, globals, attributes and containers."""
