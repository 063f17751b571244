import sys

import pytest
import torch

from cudadoc.capture.native import build

CAN_BUILD = bool(sys.platform == "linux" and torch.version.cuda and torch.__version__ >= "2.9" and build.compiler())
needs_compiler = pytest.mark.skipif(not CAN_BUILD, reason="needs Linux, a C++ compiler and CUDA's torch 2.9 or later")
