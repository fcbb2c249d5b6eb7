"""Trains on four logical CPUs, which only a new process can have: replicas.py SCENARIO DATA FOLDER BINDING..."""

import sys

import cctl_tf

# isort: split
import numpy as np
import tensorflow as tf

from cctl_tf.dataset.prepared import Prepared
from cctl_tf.storage.checkpoints import Checkpoints
from cctl_tf.training import fit, strategies
from cctl_tf.training.job import Job

scenario, data, folder, *bindings = sys.argv[1:]
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)


def ring_order():
    """GPUs gather floats in the order of their ring, and integers in that of the replicas. Then it trains again."""
    gather = tf.distribute.ReplicaContext.all_gather

    def gather_floats_backwards(self, value, axis, options=None):
        def reorder(joined):
            return tf.concat(tf.split(joined, 4)[::-1], axis=0) if joined.dtype.is_floating else joined

        return tf.nest.map_structure(reorder, gather(self, value, axis, options))

    tf.distribute.ReplicaContext.all_gather = gather_floats_backwards
    cctl_tf.train(data, f"{folder}/first", cctl_tf.load_settings(gin_params=bindings), strategy="mirrored")
    other_shapes = cctl_tf.load_settings("pooled", gin_params=[*bindings, "Network.embedding_size=4"])
    cctl_tf.train(data, f"{folder}/second", other_shapes, strategy="mirrored")


def shared_variables():
    """As under parameter servers, the devices of one worker share each variable."""
    names = [device.name for device in tf.config.list_logical_devices("CPU")]
    strategies._strategy = lambda _: tf.distribute.experimental.CentralStorageStrategy(names, names[0])
    learnt = []
    for name in ("single", "mirrored"):
        job = Job(
            Prepared(data), cctl_tf.load_settings("pooled", gin_params=bindings), Checkpoints(f"{folder}/{name}"), ""
        )
        trainer, plan = fit.set_up(job, strategies.Devices(name))
        trainer.round(0, next(trainer.rows.batches(plan, 0)), 1, {})
        learnt.append({name: tf.convert_to_tensor(value).numpy() for name, value in trainer.variables().items()})
    assert learnt[0]["biases"].any() and learnt[0]["adam/steps"] == plan.steps
    for name, values in learnt[0].items():
        np.testing.assert_allclose(learnt[1][name], values, atol=1e-3, err_msg=name)


{"ring_order": ring_order, "shared_variables": shared_variables}[scenario]()
