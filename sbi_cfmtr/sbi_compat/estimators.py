"""The configuration inside sbi's estimator builders."""

import inspect

from sbi.neural_nets import FlowMatchingConfig


def get_flow_matching_config(vf_estimator: object) -> FlowMatchingConfig:
    """Return the configuration of a `vf_estimator` argument of sbi's `FMPE`.

    Raises:
        TypeError: If `vf_estimator` is a custom builder, which has no configuration.
    """
    if vf_estimator is None or isinstance(vf_estimator, str):
        return FlowMatchingConfig()
    # `posterior_flow_nn` returns a closure with this attribute.
    if inspect.isfunction(vf_estimator) and hasattr(vf_estimator, "condition_embedding_net"):
        vf_estimator = inspect.getclosurevars(vf_estimator).nonlocals.get("config")
    if not isinstance(vf_estimator, FlowMatchingConfig):
        raise TypeError(
            "FMPE_Transformer builds its own network. To keep your embedding net, pass "
            "`vf_estimator=FlowMatchingConfig(embedding_net=net)`."
        )
    return vf_estimator
