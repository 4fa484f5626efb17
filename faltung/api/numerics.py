"""CHECK_NUMERICS: looking for NaN and infinity in each call's tensors."""

import logging
import os
from collections.abc import Iterable, Mapping

import numpy as np

from faltung import log, settings
from faltung.errors import NumericsError
from faltung.problem import Tensor
from faltung.runtime import Buffer, Device

_REPORT_ALL, _REPORT_ABNORMAL, _RAISE, _ABORT, _STATISTICS = 1, 2, 4, 8, 16


def check_numerics(device: Device, tensors: Iterable[Tensor], buffers: Mapping[str, Buffer], role: str) -> None:
    """Copies each tensor to the host, so it waits for the device."""
    bits = settings.current().check_numerics
    for tensor in (tensor for tensor in tensors if tensor.size):
        values = tensor.view(device.download(buffers[tensor.buffer], tensor.dtype, tensor.span.stop)).astype(np.float64)
        nans, infinities, zeros = (np.count_nonzero(test) for test in (np.isnan(values), np.isinf(values), values == 0))
        report = f"{role} {tensor.buffer}: {nans} NaN, {infinities} infinite and {zeros} zero of {tensor.size}"
        if bits & _STATISTICS:
            with np.errstate(all="ignore"):
                report += f"; mean {values.mean():g}, absmean {np.abs(values).mean():g}"
                report += f", min {values.min():g}, max {values.max():g}"
        is_abnormal = bool(nans or infinities)
        if bits & _REPORT_ALL or (is_abnormal and bits & (_REPORT_ABNORMAL | _ABORT)):
            log.LOGGER.log(logging.WARNING if is_abnormal else logging.INFO, "%s", report)
        if is_abnormal and bits & _RAISE:
            raise NumericsError(f"{settings.spelling('check_numerics')} found abnormal values in {report}.")
        if is_abnormal and bits & _ABORT:
            os.abort()
