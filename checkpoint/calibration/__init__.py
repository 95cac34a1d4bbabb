"""method="calibrated": chooses scales and codes from the activations that each layer receives."""
