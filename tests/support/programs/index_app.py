"""Indexes the function app in the current folder with Microsoft's worker library, and prints the names.

A script for Python 3.13: nothing imports it.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from azure.functions.decorators.core import BindingDirection, DataType
from azure_functions_runtime.bindings.meta import load_binding_registry
from azure_functions_runtime.functions import Registry
from azure_functions_runtime.loader import index_function_app

# The host's gRPC types are not in the library. Validation needs only these constants from them.
PROTOS = SimpleNamespace(
    BindingInfo=SimpleNamespace(
        out=BindingDirection.OUT.value, inout=BindingDirection.INOUT.value, undefined=DataType.UNDEFINED.value
    )
)

sys.path[0] = str(Path.cwd())
load_binding_registry()
registry = Registry()
functions = index_function_app("function_app.py")
print(json.dumps([registry.add_indexed_function(function, PROTOS).name for function in functions]))
