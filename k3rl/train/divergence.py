"""How far the trainer's log-probabilities are from the sampler's at equal weights."""

from torch import Tensor

from k3rl.errors import RunError


def divergence(log_ratios: Tensor, limit: float, step: int) -> dict[str, float]:
    """Metrics of log(p_trainer / p_sampler) for a step's freshly sampled tokens. Raises if the KL is above `limit`."""
    if not len(log_ratios):
        return {}
    # ratio - 1 - log ratio estimates KL(sampler || trainer) and is never negative. Capped, one token cannot decide it.
    kl = (log_ratios.double().expm1() - log_ratios).clamp(max=10).mean().item()
    if not kl <= limit:
        raise RunError(
            f"At step {step + 1} the trainer and the sampler differ by {kl:.3g} nats a token at equal weights, and "
            f"max_divergence is {limit}. The step is not saved. Check that both use one precision; "
            "for a model with routed experts, set engine.routing_replay=true."
        )
    gap = log_ratios.abs()
    return {"sampler_kl": kl, "logprob_gap_mean": gap.mean().item(), "logprob_gap_max": gap.max().item()}
