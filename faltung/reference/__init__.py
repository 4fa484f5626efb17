"""The two references, test data, and the measures of error.

`naive` plans the device's reference without touching a device, so solvers may import it. `trial` runs it.
"""
