"""Plain Keras layers. They take sizes, train under `fit`, and can be saved and loaded in a model of your own."""

from cctl_tf.layers.attention import HistoryAttention
from cctl_tf.layers.backbones import DCN, DLRM, MLP, DeepFM
from cctl_tf.layers.embeddings import Embeddings
from cctl_tf.layers.ren import RepresentationEnhancement
from cctl_tf.layers.san import SemanticAlign
from cctl_tf.layers.selector import Selector

__all__ = [
    "DCN",
    "DLRM",
    "MLP",
    "DeepFM",
    "Embeddings",
    "HistoryAttention",
    "RepresentationEnhancement",
    "Selector",
    "SemanticAlign",
]
