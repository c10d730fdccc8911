"""The long vectors of the default method, and all arithmetic on them: in torch, or compiled for the CPU."""
