"""From a spec that names local code, data and weights to one that names uploads."""
