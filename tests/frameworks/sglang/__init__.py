import sys
from types import ModuleType

# SGLang needs torchvision, whose release is built for CUDA. This module of it would look for its
# compiled operators, also when transformers imports it.
sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
