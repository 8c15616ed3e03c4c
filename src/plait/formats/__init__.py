"""File formats. Protobuf is seen nowhere else."""
