"""CDI names for NVIDIA's devices, and the specs behind them."""
