"""The white-box harness: any environment, inside modules that are sampled anew for each group of attempts."""

from k3rl_envs.harness.harness import Harness, HarnessConfig

__all__ = ["Harness", "HarnessConfig"]
