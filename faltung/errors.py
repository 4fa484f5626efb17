"""Every error that Faltung raises."""


class FaltungError(Exception):
    """The base of all Faltung's errors."""


class ArgumentError(FaltungError, ValueError):
    """An argument has a value that makes no sense."""


class ShapeError(ArgumentError):
    """The shapes of the tensors do not fit each other, or the stride, padding, dilation or groups."""


class DTypeError(FaltungError, TypeError):
    """An argument has a type, or an array an element type, that is not supported."""


class SettingError(FaltungError, ValueError):
    """An environment variable has a value that cannot be read."""


class DeviceError(FaltungError, RuntimeError):
    """There is no such device, or its driver failed."""


class BuildError(DeviceError):
    """A kernel did not compile. The message holds the compiler's log."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A buffer does not fit the device."""


class NoSolverError(FaltungError, RuntimeError):
    """No solver can run the problem. The message gives each solver's reason."""


class NumericsError(FaltungError, FloatingPointError):
    """A tensor holds NaN or infinity, and CHECK_NUMERICS asks for an error."""


class StorageError(FaltungError, OSError):
    """A command on the database itself cannot use its file. No other call fails for that."""
