"""`plait.quantize`: the search for a quantised model that keeps to an error budget."""
