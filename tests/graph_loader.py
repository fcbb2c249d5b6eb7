"""Loads a SavedModel as TF Serving does, with none of cctl_tf imported, and answers requests.

Standard input has a pickled list of (signature, inputs), and standard output gets the pickled scores.
"""

import pickle
import sys

import tensorflow.compat.v1 as tf

with tf.Session(graph=tf.Graph()) as session:
    signatures = tf.saved_model.load(session, ["serve"], sys.argv[1]).signature_def
    scores = []
    for name, inputs in pickle.load(sys.stdin.buffer):
        assert set(inputs) == set(signatures[name].inputs), (name, list(signatures[name].inputs))
        feed = {signatures[name].inputs[key].name: value for key, value in inputs.items()}
        scores.append(session.run(signatures[name].outputs["score"].name, feed))
pickle.dump(scores, sys.stdout.buffer)
