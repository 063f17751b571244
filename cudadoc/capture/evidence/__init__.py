"""From a checked argument to a finding: what is copied off the GPU, whether it is bad, and its picture."""
