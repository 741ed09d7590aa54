"""One example's output depends on the others in its batch."""

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    VOCAB,
    Net,
    between,
    classify,
    digits,
    headed,
    images,
    keyed,
    mlp,
    row_transformer,
    rows,
    setup,
    stepped,
    text,
    token_loss,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Batch and time exchanged


@fault("examples_mix")
def transformer_without_batch_first():
    return setup(
        Net(
            lambda m, x: m.head(m.layer(m.embed(x)).flatten(1)),
            embed=nn.Linear(8, 32),
            layer=nn.TransformerEncoderLayer(32, 4, 64),
            head=nn.Linear(256, 10),
        ),
        rows(),
    )


@healthy
def encoder_that_transposes_to_time_first():
    return setup(
        Net(
            lambda m, x: m.head(m.layer(m.embed(x).transpose(0, 1)).transpose(0, 1).flatten(1)),
            embed=nn.Linear(8, 32),
            layer=nn.TransformerEncoderLayer(32, 4, 64),
            head=nn.Linear(256, 10),
        ),
        rows(),
    )


@fault("examples_mix")
def multihead_attention_on_conv_patches_attends_over_the_batch():
    def run(m, x):
        h = m.patches(x).flatten(2).transpose(1, 2)
        return m.fc((h + m.attention(h, h, h)[0]).relu().flatten(1))

    parts = dict(patches=nn.Conv2d(1, 16, 2, 2), attention=nn.MultiheadAttention(16, 2), fc=nn.Linear(256, 10))
    return keyed(Net(run, **parts), images(), classify)


@fault("examples_mix")
def lstm_without_batch_first():
    return setup(Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(8, 48), head=nn.Linear(48, 10)), rows())


@healthy
def recurrent_classifier():
    return setup(
        Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=nn.LSTM(8, 48, batch_first=True), head=nn.Linear(48, 10)),
        rows(),
    )


@fault("examples_mix")
def cell_loop_runs_down_the_batch_axis():
    def run(m, x):
        h = None
        states = []
        for item in m.embed(x):
            h = m.cell(item, h)
            states.append(h)
        return m.fc(torch.stack(states))

    model = Net(run, embed=nn.Embedding(VOCAB, 16), cell=nn.GRUCell(16, 32), fc=nn.Linear(32, VOCAB))
    return setup(model, text(), token_loss)


@fault("examples_mix")
def feature_rows_fed_to_a_gru_as_one_unbatched_sequence():
    return setup(headed(lambda m, x: m.head(m.rnn(m.body(x))[0]), rnn=nn.GRU(96, 96, batch_first=True)), digits())


# A view in place of a permutation


@fault("examples_mix")
def final_state_viewed_without_permuting():
    return setup(
        Net(
            lambda m, x: m.head(m.rnn(x)[1].reshape(len(x), -1)),
            rnn=nn.GRU(8, 32, batch_first=True, bidirectional=True),
            head=nn.Linear(64, 10),
        ),
        rows(),
    )


@fault("examples_mix")
def batch_viewed_as_time_first():
    def run(m, x):
        return m.head(m.rnn(x.view(8, len(x), 8))[0][-1])

    return setup(Net(run, rnn=nn.RNN(8, 48), head=nn.Linear(48, 10)), rows())


@fault("examples_mix")
def branches_concatenated_along_the_batch_then_viewed():
    model = Net(
        lambda m, x: m.head(torch.cat([m.a(x), m.b(x)]).relu().view(len(x), -1)),
        a=nn.Linear(64, 32),
        b=nn.Linear(64, 32),
        head=nn.Linear(64, 10),
    )
    return setup(model, digits())


@fault("examples_mix")
def attention_heads_split_by_a_view_with_heads_first():
    def attend(m, x):
        q, k, v = (part.reshape(4, len(x), 8, 8) for part in m.qkv(x).chunk(3, -1))
        return x + m.out(F.scaled_dot_product_attention(q, k, v).permute(1, 2, 0, 3).flatten(2))

    return setup(row_transformer(Net(attend, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32))), rows())


# A reduction along the batch


@fault("examples_mix")
def features_normalized_along_the_batch():
    return setup(between(lambda m, h: 8 * F.normalize(h, dim=0)), digits())


@fault("examples_mix")
def channel_gate_pooled_over_the_batch_too():
    def run(m, x):
        h = m.conv(x).relu()
        return m.head((h * m.gate(h.mean((0, 2, 3))).sigmoid()[:, None, None]).flatten(1))

    return setup(Net(run, conv=nn.Conv2d(1, 8, 3), gate=nn.Linear(8, 8), head=nn.Linear(288, 10)), images())


@fault("examples_mix")
def attention_pooling_normalized_over_examples():
    def run(m, x):
        h = m.rnn(x)[0]
        return m.head((m.score(h).softmax(0) * h).flatten(1))

    model = Net(run, rnn=nn.GRU(8, 32, batch_first=True), score=nn.Linear(32, 1), head=nn.Linear(256, 10))
    return setup(model, rows())


@healthy
def one_bag_of_instances_in_each_batch():
    data = digits()
    x, y, *_ = data
    bags = [(a, (b == 0).any().float()[None]) for a, b in zip(x.split(7), y.split(7))]

    def run(m, x):
        h = m.net(x)
        return m.head((m.score(h).softmax(0) * h).sum(0))

    model = Net(
        run,
        net=mlp(64, 32),
        score=nn.Linear(32, 1),
        head=nn.Linear(32, 1),
    )
    return setup(model, data, nn.BCEWithLogitsLoss(), train_data=bags, val_data=None)


# Rows that are the nodes of a graph


@healthy
def graph_convolution_on_one_shared_graph():
    def step(model, graph):
        return F.cross_entropy(model(graph["x"], graph["edges"])[graph["mask"]], graph["y"][graph["mask"]])

    def run(m, x, edges):
        for i, layer in enumerate(m.layers):
            x = layer(x.relu() if i else x)
            x = torch.zeros_like(x).index_add(0, edges[0], x[edges[1]]) / 5
        return x

    x, y = (t[:400] for t in digits()[:2])
    edges = torch.stack([torch.arange(400).repeat_interleave(5), (-torch.cdist(x, x)).topk(5).indices.flatten()])
    graph = {"x": x, "y": y, "edges": edges}
    known = torch.arange(400) < 250
    model = Net(run, layers=nn.ModuleList([nn.Linear(64, 48), nn.Linear(48, 10)]))
    return stepped(model, [graph | {"mask": known}], step, [graph | {"mask": ~known}])


@healthy
def graph_network_whose_rows_are_nodes_that_mix():
    data = digits()
    x, y, *_ = data
    x = x[:300]
    y = y[:300]
    neighbours = torch.zeros(300, 300).scatter(1, torch.cdist(x, x).topk(5, largest=False).indices, 0.2)
    model = Net(
        lambda m, x, a: a @ m.second((a @ m.first(x)).relu()), first=nn.Linear(64, 32), second=nn.Linear(32, 10)
    )
    graph = {"x": x, "edges": neighbours, "y": y, "known": torch.arange(300) < 200}

    def step(model, g):
        return F.cross_entropy(model(g["x"], g["edges"])[g["known"]], g["y"][g["known"]])

    return setup(model, data, step=step, train_data=[graph], val_data=None, lr=1e-2)


@healthy
def graphs_batched_as_one_list_of_nodes():
    def collate(examples):
        x, y = torch.utils.data.default_collate(examples)
        graph, row, column = (x > 0.5).nonzero().T
        return (torch.stack([row / 2 - 1.75, column / 2 - 1.75, x[graph, row, column]], 1), graph), y

    def run(m, batch):
        nodes, graph = batch
        return m.head(torch.zeros(int(graph.max()) + 1, 32).index_add(0, graph, m.node(nodes)) / 10)

    data = rows()
    x, y, vx, vy = data
    return setup(
        Net(run, node=mlp(3, 32, depth=1), head=mlp(32, 10, depth=1)),
        data,
        lr=3e-3,
        train_data=DataLoader(TensorDataset(x, y), 64, shuffle=True, collate_fn=collate),
        val_data=DataLoader(TensorDataset(vx, vy), 64, collate_fn=collate),
    )
