"""Every use of Numba beyond its documented interface. Check these before raising its cap.

Numba is slow to import, so each function imports what it needs.
"""

import threading
from collections.abc import Callable
from typing import Any, cast


def lower_cfunc(function: Callable[..., Any], signature: Any) -> tuple[str, str]:
    """The LLVM text of a `cfunc`, and the name of its entry."""
    from numba.core.ccallback import CFunc  # noqa: PLC0415
    from numba.core.compiler import Compiler  # noqa: PLC0415
    from numba.core.compiler_lock import global_compiler_lock  # noqa: PLC0415

    def pipeline(typing: Any, target: Any, _: None, *others: Any) -> Any:
        """The text is optimized later, for its own target. Twice would take a fifth longer."""
        library = target.codegen().create_library(function.__name__)
        library._optimize_functions = lambda module: None
        return Compiler(typing, target, library, *others)

    types = signature.args, signature.return_type
    cfunc: Any = CFunc(function, types, {}, {"error_model": "numpy"}, cast(Any, pipeline))
    with global_compiler_lock:
        # `compile` would go on to make machine code for the processor that Numba has in mind.
        # That doubles the time, and LLVM aborts the process if that processor is an older one.
        result = cfunc._compile_uncached()
        return result.library.get_llvm_str(), result.fndesc.llvm_cfunc_wrapper_name


def simulate(kernel: Callable[[Any], None], blocks: int, threads: int, argument: Any) -> None:
    """Run a CUDA kernel on the simulator, whether or not the environment has switched that on."""
    from numba.cuda import simulator  # noqa: PLC0415

    simulator.jit(kernel)[blocks, threads](argument)


def simulated_thread() -> Any:
    """Inside `simulate`, it has `threadIdx`, `blockIdx` and `syncthreads`."""
    return threading.current_thread()
