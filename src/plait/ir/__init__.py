"""The intermediate representation: sizes, element types, graphs, and their verifier and printer."""
