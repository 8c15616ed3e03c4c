"""What the back ends share: fusion, index maps, scalar code and buffer lifetimes."""
