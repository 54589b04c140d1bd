"""What the tests' shared fork servers import last, so that each of thousands of workers starts and ends sooner.

Scripts that tests run, and recipes with their own variables, start fork servers without this module.
"""

import atexit
import sys
import weakref

import rollspec.collectors.env_groups.step_host  # noqa: F401

# A worker runs the exit handlers that it inherits. Torch's unregister hundreds of operators, and Ray's, which TorchRL
# brings, imports more of Ray. Handlers that a worker adds for itself still run.
for finalizer in list(weakref.finalize._registry):
    finalizer.atexit = False
if "ray" in sys.modules:
    atexit.unregister(sys.modules["ray"].shutdown)
