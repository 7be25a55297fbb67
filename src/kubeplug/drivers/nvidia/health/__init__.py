"""Each GPU's health: the threads that ask NVML, what counts as a fault, and its record."""
