"""Back ends: from a graph to something that runs on one kind of device."""
