"""cudadoc names the operator, the line and the values behind "CUDA error: device-side assert triggered"."""

__version__ = "0.1.0"
