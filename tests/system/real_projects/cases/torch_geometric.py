"""Networks on random graphs, whose numbers of nodes and edges change with each batch."""

import torch
from torch.nn import functional as F
from torch_geometric.nn import GAT, GCN, GIN, global_mean_pool

from ..case import Case
from ..training import in_lightning

SIZES = {"in_channels": 5, "hidden_channels": 8, "num_layers": 2, "out_channels": 3, "dropout": 0.1}


def random_graph():
    nodes = int(torch.randint(20, 40, ()))
    return torch.randn(nodes, 5), torch.randint(nodes, (2, 3 * nodes))


def node_class_loss(model):
    features, edges = random_graph()
    return F.cross_entropy(model(features, edges), torch.randint(3, (len(features),)))


def graph_class_loss(model):
    features, edges = random_graph()
    graph_of_node = torch.arange(len(features)) * 4 // len(features)
    return F.cross_entropy(global_mean_pool(model(features, edges), graph_of_node), torch.randint(3, (4,)))


CASES = [
    Case("GCN", in_lightning(lambda: GCN(**SIZES), node_class_loss)),
    Case("GAT", in_lightning(lambda: GAT(**SIZES, heads=2), node_class_loss)),
    Case("GIN", in_lightning(lambda: GIN(**SIZES, norm="batch_norm", jk="cat"), graph_class_loss)),
]
