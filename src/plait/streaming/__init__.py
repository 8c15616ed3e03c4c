"""`plait.stream`: an offline model, run frame by frame."""
