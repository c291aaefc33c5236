"""Noisy waves, for the forecasting packages."""

import numpy as np
import pandas as pd


def waves(count=6, length=60):
    noise = np.random.default_rng(0).normal(0, 0.2, count * length)
    series, time = np.divmod(np.arange(count * length), length)
    season = np.sin(time / 2)
    return pd.DataFrame(
        {"series": series.astype(str), "time": time, "season": season, "y": 3 + series + season + noise}
    )
