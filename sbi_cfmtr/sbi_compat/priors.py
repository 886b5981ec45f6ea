"""sbi's unexported prior wrappers, and the private attributes of its `RestrictedPrior`."""

from sbi.utils import RestrictedPrior
from sbi.utils.torchutils import set_validate_args
from sbi.utils.user_input_checks_utils import OneDimPriorWrapper, PytorchReturnTypeWrapper
from torch.distributions import Distribution

from ..numerics.aliases import SetLike

__all__ = ["OneDimPriorWrapper", "PytorchReturnTypeWrapper", "get_restriction", "set_validate_args"]


def get_restriction(proposal: RestrictedPrior) -> tuple[Distribution, SetLike | None]:
    """Return the prior that `proposal` truncates, and its target observation if that is known.

    The observation is the `x_o` of the acceptance function of `truncate_prior`, or the default x
    of the posterior that sbi's density threshold evaluates.
    """
    accept_function = proposal._accept_reject_fn
    posterior = getattr(accept_function, "_dist", None)
    return proposal._prior, getattr(accept_function, "x_o", getattr(posterior, "default_x", None))
