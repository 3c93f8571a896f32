"""The vendors' modules that the worker loads."""

# The public `portable_lib` wraps this module, and takes three more seconds to import ExecuTorch's compiler.
EXECUTORCH = "executorch.extension.pybindings._C"
REFERENCE_MODEL = "tosa_tools.tosa_reference_model"
VELA = "ethosu.vela.vela"
