"""The small studies of "When to use parametric models in reinforcement learning?" (van Hasselt et al., 2019)."""
