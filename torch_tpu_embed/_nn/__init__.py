"""How PyTorch sees tables: modules, Parameters, autograd and the optimizer. Nothing here does a step's arithmetic."""
