"""A model whose feature names need escaping in HTML, Matplotlib, CSV and terminals."""

import numpy as np
import pandas as pd

import streampca as sp
from tests.helpers import create_rows

NAMES = ["<script>document.title=1</script>", "$x$", "=1+1", "温度 $\\bad{$\x1b[2J"]
X = create_rows(300, 4)
TABLE = pd.DataFrame(X, columns=NAMES).assign(site="north", empty=np.nan)
MODEL = sp.pca(TABLE, 3, standardize=True, ddof=1)
