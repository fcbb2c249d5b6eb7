"""The train step on an accelerator that has JAX and no TensorFlow, by way of its StableHLO.

`write FOLDER` compiles the step for some workloads, and takes steps on this CPU. `run FOLDER` takes the same steps in
jaxlib, compares the losses and the weights, and times further steps with the batch already on the device.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

import numpy as np

_STEPS = 20
_TIMED_STEPS = 500
_WORKLOADS = {  # Each one's method and gin file. Their simulated logs are `write_reference`'s.
    "default cctl": ("cctl", []),
    "reference pooled": ("pooled", ["reference"]),
    "reference cctl": ("cctl", ["reference"]),
}


def write(folder: Path, name: str, scratch: Path) -> None:
    import tensorflow as tf
    from common import cctl, write_reference

    from cctl_tf.cli import config
    from cctl_tf.dataset.prepared import Prepared
    from cctl_tf.storage.checkpoints import Checkpoints
    from cctl_tf.training import fit
    from cctl_tf.training.job import Job
    from cctl_tf.training.step import Step
    from cctl_tf.training.strategies import Devices

    method, gin_files = _WORKLOADS[name]
    flags = [*write_reference(scratch, 100_000, 10_000), *(f"--gin_file={file}" for file in gin_files)]
    cctl("prepare", *flags, f"--output_dir={scratch / 'data'}")
    _, settings = config.load(method, gin_files, ["Schedule.xla=True"], {})
    job = Job(Prepared(scratch / "data"), settings, Checkpoints(str(scratch / "model")), str(scratch / "board"))
    trainer, plan = fit.set_up(job, Devices("single"))
    sizes = {"target": plan.target_batch, "source": plan.source_batch}
    stacked = {domain: next(trainer.rows.rounds(domain, 1, rows, 0, range(1))) for domain, rows in sizes.items()}
    arguments = tf.nest.map_structure(lambda column: tf.constant(column[0]), stacked), tf.constant(1.0)

    step = Step(trainer.method)
    compiled = tf.function(lambda *given: tf.stack(step(*given)[0]), jit_compile=True, autograph=False)
    concrete = compiled.get_concrete_function(*arguments)
    inputs = [*tf.nest.flatten(arguments), *concrete.captured_inputs]

    def value(tensor: tf.Tensor) -> np.ndarray:
        if tensor.dtype != tf.resource:
            return tensor.numpy()
        return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=tensor._handle_data.shape_and_type[0].dtype).numpy()

    arrays = {f"before {number}": value(tensor) for number, tensor in enumerate(inputs)}
    module = compiled.experimental_get_compiler_ir(*arguments)("stablehlo")
    figures = np.stack([compiled(*arguments) for _ in range(_STEPS)])
    arrays |= {f"after {number}": value(tensor) for number, tensor in enumerate(inputs)}
    np.savez_compressed(folder / f"{name}.npz", module=module, figures=figures, rows=sum(sizes.values()), **arrays)


def run(path: Path) -> list[object]:
    import jax
    import jax.extend.backend

    stored = np.load(path)
    # StableHLO has no copy, and jaxlib takes nothing else. A conversion to the same type is one.
    module = str(stored["module"]).replace("mhlo.copy", "stablehlo.convert")
    count = sum(name.startswith("before") for name in stored)
    numbers = [number for number in range(count) if stored[f"before {number}"].size]  # Empty ones are no parameters.
    before, after = ([stored[f"{when} {number}"] for number in numbers] for when in ("before", "after"))
    aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", module)
    output_of = {int(parameter): int(output) for parameter, output in aliases}  # The variables that a step changes
    device = jax.devices()[0]
    executable = jax.extend.backend.get_backend().compile_and_load(module, [device])
    with jax.enable_x64():
        inputs = [jax.device_put(array, device) for array in before]

    def step() -> jax.Array:
        outputs = executable.execute(inputs)
        for number, output in output_of.items():
            inputs[number] = outputs[output]
        return outputs[0]

    figures_gap = np.abs(np.stack([step() for _ in range(_STEPS)]) - stored["figures"]).max()
    moved = np.concatenate([(after[n] - before[n]).ravel() for n in output_of])
    errors = np.concatenate([(np.asarray(inputs[n]) - after[n]).ravel() for n in output_of])
    start = time.perf_counter()
    jax.block_until_ready([step() for _ in range(_TIMED_STEPS)])
    seconds = (time.perf_counter() - start) / _TIMED_STEPS
    error = np.linalg.norm(errors) / np.linalg.norm(moved)
    rows = int(stored["rows"])
    return [path.stem, device.device_kind, rows, f"{figures_gap:.1e}", f"{error:.1e}", f"{1000 * seconds:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["write", "run"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    if options.part == "write":
        options.folder.mkdir(parents=True, exist_ok=True)
        for workload in _WORKLOADS:
            with tempfile.TemporaryDirectory() as scratch_name:
                write(options.folder, workload, Path(scratch_name))
    else:
        print("| workload | device | rows a step | largest gap in a loss | error ÷ change of the state | ms a step |")
        for file in sorted(options.folder.glob("*.npz")):
            print("| " + " | ".join(map(str, run(file))) + " |")
