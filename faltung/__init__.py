"""Verified convolution kernels for any OpenCL device."""
