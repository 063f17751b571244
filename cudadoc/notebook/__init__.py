"""What runs inside the notebook's kernel: the hooks, the magics and the widgets."""
