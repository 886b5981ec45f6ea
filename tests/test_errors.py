"""Exception types and the attribution of warnings."""

import pickle

import pytest
import torch

from sbi_cfmtr.numerics import errors
from sbi_cfmtr.numerics.precision import disable_autocast


@pytest.mark.parametrize("error_type", errors.RemediableError.__subclasses__())
def test_remediable_error_survives_pickling(error_type):
    error = pickle.loads(pickle.dumps(error_type("The cause.")))
    assert error.problem == "The cause."
    assert str(error) == f"The cause. {error_type.remedy}"


def test_warning_of_decorated_function_points_at_caller():
    with pytest.warns(UserWarning, match="message") as captured:
        torch.no_grad()(disable_autocast()(errors.emit_warning))("message")
    assert captured[0].filename == __file__
