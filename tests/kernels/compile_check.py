"""Compiles the Triton kernels for a card without that card, and checks them against its memory limits.

    python -m tests.kernels.compile_check [--sample | --all] [-k TEXT] [CAPABILITY ...]

It needs its own process: the other tests switch Triton to its interpreter, which compiles nothing.
"""

import argparse
import ast
import json
import sys
import zlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource

import pdserve
from pdserve.common.errors import UsageError
from pdserve.kernels.cuda.backend import CudaKernels
from pdserve.kernels.cuda.launch import Gpu
from pdserve.kernels.interface import KernelLimits
from tests.kernels import configurations

# Bytes per thread block, from the CUDA programming guide. Not read from `Gpu`, which is under test.
SHARED_MEMORY = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
TENSOR_MEMORY_COLUMNS = 512  # on sm_100; the other cards use none
SAMPLE_ONE_IN = 5


class Launch(NamedTuple):
    kernel: str  # its module and name
    key: str  # Triton's cache key: argument types, compile-time values and options
    source: ASTSource
    options: dict


def card(capability):
    return Gpu(132, divmod(capability, 10))


def record_launches(capability, case):
    """What `case` would launch on that card. Nothing is compiled or run."""
    target, launches = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )

    def record(*, key, fn, compile, **_):
        name = f"{fn.module}.{fn.name}"
        kind = GluonASTSource if fn.jit_function.is_gluon() else ASTSource
        source = kind(fn.jit_function, compile["signature"], compile["constants"], compile["configs"][0])
        options = json.loads(compile["specialization_data"])["options"]
        options = {option: value for option, value in options.items() if not isinstance(value, list)}
        launches[name, key] = Launch(name, key, source, options)
        return True  # tells Triton to skip this launch

    # Asking for cuDNN, where it can serve the case, also reaches the kernels that prepare its inputs.
    backend = "cudnn" if getattr(case, "allows_cudnn", False) else "triton"
    backend = "auto" if getattr(case, "rounds_queries", False) else backend
    triton.runtime.driver.set_active(driver)
    with (
        triton.knobs.runtime.scope(),
        mock.patch.object(Gpu, "of", return_value=card(capability)),
        mock.patch.object(torch.backends.cudnn, "is_available", return_value=True),
    ):
        triton.knobs.runtime.jit_cache_hook = record
        case.run(CudaKernels(KernelLimits(1024, 256, 2048, backend), torch.device("meta")))
    return list(launches.values())


class MemoryAllocated(Exception):
    """Ends a compilation early, and carries its shared memory and tensor memory."""


def memory_needed(capability, launch, assemble):
    """Bytes of shared memory and columns of tensor memory.

    Triton fixes both just before it lowers a kernel to LLVM. Stopping there is several times faster than
    going on to machine code, as `assemble` does.
    """
    target = GPUTarget("cuda", capability, 32)
    if assemble:
        metadata = triton.compile(launch.source, target, launch.options).metadata
        return metadata.shared, metadata.tmem_size or 0
    backend = type(triton.compiler.make_backend(target))
    make_llir = backend.make_llir

    def allocate_only(self, module, *arguments):
        def stop(passes, *_):
            passes.run(module, "allocate")
            shared, tensor = (module.get_int_attr(name) for name in ("ttg.shared", "ttg.tensor_memory_size"))
            raise MemoryAllocated(shared, tensor or 0)

        with mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            return make_llir(self, module, *arguments)

    try:
        with mock.patch.object(backend, "make_llir", allocate_only):
            return memory_needed(capability, launch, assemble=True)  # returns only from Triton's cache
    except MemoryAllocated as allocated:
        return allocated.args


def each_launch(launch):
    return launch.key


def each_tiled_launch(launch):
    return None if launch.kernel.endswith(configurations.UNTILED) else launch.key


def each_tile(launch):
    return launch.options["num_warps"], launch.options["num_stages"]


def check_card(capability, cases, compiled, variant=each_launch, assemble=False, only="", one_in=1):
    """Yields what is wrong with `cases` on that card.

    Each `variant` of a kernel is compiled once, if its module and name contain the text `only`.
    `one_in` compiles only a sample of them, which is the same in every run.
    """
    for case in cases:
        must_refuse = getattr(case, "fp8", False) and hasattr(case, "page") and capability < 89  # KV
        try:
            launches = record_launches(capability, case)
        except UsageError as error:
            if not must_refuse or "compute capability 8.9" not in str(error):
                yield f"sm_{capability} {case} is refused: {error}"
            continue
        if must_refuse:
            yield f"sm_{capability} {case} is not refused"
        for launch in launches:
            key = capability, launch.kernel, variant(launch)
            if key in compiled or only not in launch.kernel:
                continue
            compiled.add(key)
            where = f"sm_{capability} {launch.kernel} in {case}"
            if zlib.crc32(where.encode()) % one_in:
                continue
            try:
                shared, tensor = memory_needed(capability, launch, assemble)
            except Exception as error:  # Triton's stages raise unrelated types
                yield f"{where} does not compile: {error}"
                continue
            print(f"{shared:>7} B  {where}", flush=True)
            if shared > SHARED_MEMORY[capability]:
                yield f"{where} needs {shared} B of shared memory, of {SHARED_MEMORY[capability]}"
            if tensor > TENSOR_MEMORY_COLUMNS:
                yield f"{where} needs {tensor} columns of tensor memory, of {TENSOR_MEMORY_COLUMNS}"


def launchable_kernels(package):
    """Every `@triton.jit` function in the package's source, except helpers that are only ever called."""
    kernels, called, launched = [], set(), set()
    for path in package.rglob("*.py"):
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and any(_name(d) == "jit" for d in node.decorator_list):
                kernels.append((module, node.name))
                # A helper may also be passed to a scan, or to the warps that are to run it.
                called |= {_name(use) for use in ast.walk(node) if isinstance(use, ast.Call | ast.Name)}
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
                launched.add(_name(node.func.value))
    return {f"{module}.{name}" for module, name in kernels if name in launched or name not in called}


def _name(node):
    """`f` for each of `f`, `module.f` and `module.f(...)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capabilities", nargs="*", type=int, help="such as 89; all six by default")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--sample", action="store_true", help="sm_90, sm_89's memory, a fifth of the rest")
    extent.add_argument("--all", action="store_true", help="sweep the sizes, to machine code; takes hours")
    parser.add_argument("-k", default="", metavar="TEXT", help="only kernels with it in their module or name")
    arguments = parser.parse_args()
    # These save time, and change neither the memory needed nor the instructions that ptxas accepts.
    triton.knobs.compilation.disable_line_info = triton.knobs.nvidia.disable_ptxas_opt = True
    problems, compiled, assembled = [], set(), set()
    for capability in arguments.capabilities or SHARED_MEMORY:
        gpu = card(capability)
        one_in = SAMPLE_ONE_IN if arguments.sample and not gpu.is_hopper else 1
        check = partial(check_card, only=arguments.k, one_in=one_in)
        if arguments.all:
            problems += check(capability, configurations.all_cases(gpu), compiled, assemble=True)
            continue
        # sm_89 has the least memory and every feature, so a tile that is too large shows there first.
        fits = partial(check, one_in=1) if capability == 89 else check
        problems += fits(capability, configurations.worst_cases(gpu), compiled, each_tiled_launch)
        if capability != 86:  # it has the instructions of sm_80 and the tiles of sm_89
            problems += check(capability, configurations.small_cases(gpu), assembled, each_tile, True)
        if capability in (89, 90):  # the small tiles and the large ones
            problems += check(capability, configurations.option_cases(), set(), each_tile)
    if not arguments.capabilities and not arguments.all:  # some kernels run on one card only
        kernels = {each for each in launchable_kernels(Path(pdserve.__file__).parent) if arguments.k in each}
        for cases, done in (("small_cases", assembled), ("worst_cases", compiled)):
            missed = kernels - {kernel for _, kernel, _ in done}
            problems += [f"{kernel} is not reached by configurations.{cases}" for kernel in sorted(missed)]
    if not compiled:
        problems.append(f"no kernel has {arguments.k!r} in its module or name")
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
