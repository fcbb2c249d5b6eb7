"""Loads a SavedModel with the C++ runtime that TF Serving uses: c_loader.py LIBTENSORFLOW EXPORT.

It must run in a process without TensorFlow's Python package. Standard input has a pickled list of
({input tensor: array}, output tensor), and standard output gets the pickled results.
"""

import ctypes
import pickle
import sys
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

FLOAT, INT32, STRING, STRING_BYTES = 1, 3, 7, 24


class Output(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


library = ctypes.CDLL(sys.argv[1])


def call(name, *arguments, returns=c_void_p):
    function = getattr(library, name)
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def check():
    assert not call("TF_GetCode", status, returns=c_int), call("TF_Message", status, returns=c_char_p)


def output(name):
    operation, index = name.split(":")
    return Output(call("TF_GraphOperationByName", graph, operation.encode()), int(index))


def tensor(values):
    is_text = values.dtype.kind in "OUS"
    shape, size = (c_int64 * values.ndim)(*values.shape), values.size * (STRING_BYTES if is_text else 4)
    number_type, numpy_type = (INT32, np.int32) if values.dtype.kind == "i" else (FLOAT, np.float32)
    made = call("TF_AllocateTensor", STRING if is_text else number_type, shape, values.ndim, c_size_t(size))
    data = call("TF_TensorData", made).value
    if not is_text:
        ctypes.memmove(data, values.astype(numpy_type).tobytes(), size)
        return made
    for place, text in enumerate(values.flat):
        encoded, cell = text if isinstance(text, bytes) else text.encode(), c_void_p(data + place * STRING_BYTES)
        call("TF_StringInit", cell)
        call("TF_StringCopy", cell, encoded, c_size_t(len(encoded)))
    return made


status, graph = call("TF_NewStatus"), call("TF_NewGraph")
options, tags = call("TF_NewSessionOptions"), (c_char_p * 1)(b"serve")
session = call("TF_LoadSessionFromSavedModel", options, None, sys.argv[2].encode(), tags, 1, graph, None, status)
check()
results = []
for feeds, fetch in pickle.load(sys.stdin.buffer):
    names, values = (Output * len(feeds))(*map(output, feeds)), (c_void_p * len(feeds))(*map(tensor, feeds.values()))
    wanted, found = (Output * 1)(output(fetch)), (c_void_p * 1)()
    call("TF_SessionRun", session, None, names, values, len(feeds), wanted, found, 1, None, 0, None, status)
    check()
    rows = call("TF_Dim", c_void_p(found[0]), 0, returns=c_int64)
    results.append(call("TF_TensorData", c_void_p(found[0]), returns=POINTER(ctypes.c_float))[:rows])
pickle.dump(results, sys.stdout.buffer)
