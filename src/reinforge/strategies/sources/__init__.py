"""Where batches come from: rollouts of the policy, or fixed replies."""
