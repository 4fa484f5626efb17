"""The comparison with PyTorch. docs/performance.md gives the method."""
