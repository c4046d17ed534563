"""The fused GPU backend. No other package imports Triton."""
