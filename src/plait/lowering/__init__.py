"""What all devices share: fusion, index maps, scalar code and buffer lifetimes."""
