import numpy as np
from pytorch_tabnet.tab_model import TabNetClassifier

rng = np.random.default_rng(0)
TabNetClassifier(n_steps=2, verbose=0).fit(
    rng.normal(size=(96, 8)), rng.integers(3, size=96), max_epochs=3, batch_size=16, virtual_batch_size=8
)
