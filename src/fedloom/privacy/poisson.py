"""Poisson draws from a cryptographic generator, by the transformed rejection of Hörmann (1993).

NumPy has the same method, but takes no secret key. It also subtracts logarithms that are as large as the mean, so its
test of a draw has no correct digit left at the means of up to 2⁵⁶ that a secure sum needs. Here nothing that large is
ever subtracted: a draw is kept as its distance from the mean.
"""

import math

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

LEAST_MEAN = 1 << 10
LARGEST_MEAN = 1 << 56
#: A draw further from the mean than so many deviations is rejected. Its probability is below 1e-28.
_REACH = 12
#: Enough for float64 within that reach, even at the least mean.
_SERIES_TERMS = 12
#: The paper's hat dips a little below the distribution at some means, so it is raised by this factor.
_MARGIN = 1.005


def log_probability(distance: np.ndarray, mean: int) -> np.ndarray:
    """Of `mean + distance`. This is Stirling's formula, with the deviance as the series of Loader (2000)."""
    count = distance + float(mean)
    ratio = distance / (count + float(mean))
    square = ratio * ratio
    series = np.zeros_like(ratio)
    for term in range(_SERIES_TERMS, 0, -1):
        series = (series + 1 / (2 * term + 1)) * square
    deviance = distance * ratio + 2 * count * ratio * series
    stirling_error = (1 / 12 - 1 / (360 * count * count)) / count
    return -deviance - stirling_error - 0.5 * np.log(2 * math.pi * count)


class Poisson:
    def __init__(self, mean: int, key: bytes) -> None:
        """All draws follow from the 32 bytes of `key`, through AES in counter mode."""
        assert LEAST_MEAN <= mean <= LARGEST_MEAN
        self._mean = mean
        self._stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        # The paper's constants, under its names. They shape a hat that lies just above the distribution.
        self._b = 0.931 + 2.53 * math.sqrt(mean)
        self._a = -0.059 + 0.02483 * self._b
        self._inverse_alpha = (1.1239 + 1.1328 / (self._b - 3.4)) * _MARGIN
        self._v_r = (0.9277 - 3.6224 / (self._b - 2)) / _MARGIN**2

    def distances(self, count: int) -> np.ndarray:
        """The next draws, each less the mean."""
        found = [np.empty(0)]
        missing = count
        while missing:
            # About one candidate in nine is rejected.
            candidates = missing + missing // 7 + 16
            accepted = self._accepted(self._uniform(candidates) - 0.5, self._uniform(candidates))[:missing]
            found.append(accepted)
            missing -= len(accepted)
        return np.concatenate(found).astype(np.int64)

    def _uniform(self, count: int) -> np.ndarray:
        """Numbers in (0, 1)."""
        words = np.frombuffer(self._stream.update(bytes(8 * count)), "<u8")
        return ((words >> 12) + 0.5) / 2**52

    def candidates(self, u: np.ndarray) -> np.ndarray:
        """The distances for numbers in (-½, ½)."""
        return np.floor((2 * self._a / (0.5 - np.abs(u)) + self._b) * u + 0.43)

    def acceptance(self, u: np.ndarray) -> np.ndarray:
        """The probability with which each candidate is kept."""
        distance = self.candidates(u)
        within_reach = np.abs(distance) <= _REACH * math.sqrt(self._mean)
        probability = np.exp(log_probability(np.where(within_reach, distance, 0), self._mean))
        hat = self._inverse_alpha / (self._a / (0.5 - np.abs(u)) ** 2 + self._b)
        return np.where(within_reach, probability / hat, 0)

    def surely_accepted(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Where `v` is known to be below `acceptance(u)`. That saves computing it for four draws in five."""
        return (np.abs(u) <= 0.43) & (v <= self._v_r)

    def _accepted(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        kept = self.surely_accepted(u, v)
        unsure = np.flatnonzero(~kept)
        kept[unsure] = v[unsure] <= self.acceptance(u[unsure])
        return self.candidates(u[kept])
