"""The bundled models give the results that version 0.2.0 recorded."""

import json
from pathlib import Path

import numpy as np
import pytest
from recorded_values import CASES

RECORDED = json.loads((Path(__file__).parent / "data" / "recorded-values.json").read_text("utf-8"))
# In Å, eV, e and V. The networks run in float32, and their rounding depends on the vector width.
ABSOLUTE_TOLERANCES = {
    "energy": 2e-5,
    "forces": 1e-4,
    "stress": 1e-7,
    "positions": 1e-4,
    "types": 0,
    "probabilities": 1e-4,
    "moments": 1e-5,
    "potential": 1e-4,
}


@pytest.mark.parametrize("case", RECORDED)
def test_bundled_model_gives_its_recorded_values(case):
    compute_values, model_name = CASES[case]
    values = compute_values(model_name)
    for name, expected in RECORDED[case].items():
        np.testing.assert_allclose(
            values[name], expected, rtol=1e-5, atol=ABSOLUTE_TOLERANCES[name], err_msg=name
        )
