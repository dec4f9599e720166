"""The cases' path for a GPU, on the stand-in device."""

import pytest
from helpers import RECIPES, matrix, train


@pytest.mark.parametrize(("case", "recipe"), matrix(RECIPES, ("recsys_dssm", "tuned")))
def test_a_case_learns_on_the_device_as_on_the_cpu_and_reports_its_peak(tmp_path, device, case, recipe):
    settings = f"case={case}", f"recipe={recipe}"
    on_device, on_cpu = device.train(tmp_path / "device", *settings), train(tmp_path / "cpu", *settings)
    assert on_device.result["memory"]["peak_tensor_bytes"] == pytest.approx(on_device.peak_bytes, rel=0.05)
    assert on_device.result["metrics"]["train_loss"] == pytest.approx(on_cpu["metrics"]["train_loss"], rel=1e-3)
