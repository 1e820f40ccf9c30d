"""PyTorch models with memory, each stepped beside its bundle over a run that `freeze` has not seen."""

import copy
import io
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import edgemp
from edgemp import reference
from edgemp.graph.layers import Dropout, Recurrence, Scale, State
from tests.importers.models import ROWS, Model

RUN = np.random.default_rng(1).normal(size=(12, 4)).astype(np.float32)
WINDOWS = np.random.default_rng(2).normal(size=(6, 9, 4)).astype(np.float32)
LAYERS = {
    "gru": lambda **options: nn.GRU(4, 6, **options),
    "lstm": lambda **options: nn.LSTM(4, 6, 2, **options),
    "projected": lambda **options: nn.LSTM(4, 8, 2, proj_size=6, bias=False, **options),
    "tanh": lambda **options: nn.RNN(4, 6, **options),
    "relu": lambda **options: nn.RNN(4, 6, 3, nonlinearity="relu", **options),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore::DeprecationWarning")


def frozen(model, inputs=ROWS, **options):
    return edgemp.freeze(model.eval() if hasattr(model, "eval") else model, inputs, allow_deterministic=True, **options)


def assert_gives(bundle, expected, rows=RUN):
    expected = expected.detach().reshape(len(rows), -1)
    np.testing.assert_allclose(reference.plain(bundle.network, rows.reshape(len(rows), -1)), expected, atol=2e-5)


def stepped(step, state=None):
    """`step` takes one row (1, d) and the state, and returns the answer and the next state."""
    answers = []
    for row in torch.tensor(RUN):
        answer, state = step(row[None], state)
        answers.append(answer.clone())
    return torch.stack(answers)


def called(model):
    return stepped(lambda x, _: (model(x), None))


def through_a_file(model):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def with_layer(forward, layer, **parts):
    return Model(forward, rnn=layer, **parts)


@pytest.mark.parametrize(("kind", "batch_first"), [(kind, at % 2 == 0) for at, kind in enumerate(LAYERS)])
def test_a_module_that_answers_at_every_step_has_a_state(kind, batch_first):
    model = with_layer(lambda m, x: m.fc2(m.drop(m.rnn(x)[0])), LAYERS[kind](batch_first=batch_first))
    bundle = frozen(model)
    assert (bundle.inputs, bundle.outputs) == (4, 3)
    assert_gives(bundle, model(torch.tensor(RUN).unsqueeze(0 if batch_first else 1)))


def looping(m, x):
    state, answers = m.start.expand(len(x), -1), []
    for step in x.unbind(1):
        state = m.rnn(step, state)
        answers.append(m.fc2(state))
    return torch.stack(answers, 1), state


def test_a_loop_over_a_cell_from_a_learned_start():
    model = with_layer(looping, nn.GRUCell(4, 6), start=nn.Parameter(torch.linspace(-1, 1, 6)))
    assert_gives(frozen(model), model(torch.tensor(RUN)[None])[0])


def test_dropout_between_layers_is_a_site_and_the_first_layer_keeps_a_state_apart():
    layer = nn.GRU(4, 6, 2, dropout=0.3)
    network = frozen(layer).network
    assert [(site.rate, site.width) for site in network.every(Dropout)] == [(0.3, 6)]
    assert [state.width for state in network.every(State)] == [6, 6]
    factors = torch.tensor([0, 1, 1, 0, 1, 1]) / 0.7
    with torch.no_grad():
        masked = copy.deepcopy(layer)
        masked.weight_ih_l1 *= factors
        expected = masked(torch.tensor(RUN))[0]
    factors, shift = factors.numpy(), np.zeros(6, np.float32)
    fixed = network.rewritten(
        lambda _, node: Scale(sources=node.sources, scale=factors, shift=shift) if isinstance(node, Dropout) else node
    )
    np.testing.assert_allclose(reference.plain(fixed, RUN), expected, atol=1e-5)


def test_scalers_a_chosen_layer_and_declared_dropout_keep_the_state():
    model = with_layer(lambda m, x: m.fc2(m.fc1(x) + m.rnn(x)[0]).tanh(), nn.GRU(4, 6))
    with pytest.warns(UserWarning, match="Declared"):
        options = {
            "input_scaler": (1, 2),
            "output_scaler": (5, 3),
            "dropout": {"before:rnn": 0.2},
            "output": "layer:fc2",
        }
        bundle = frozen(model, 1 + 2 * ROWS, **options)
    assert_gives(bundle, 5 + 3 * model(torch.tensor(RUN)).atanh(), 1 + 2 * RUN)
    (site,) = bundle.network.every(Dropout)
    assert len(bundle.network.consumers[site]) == 3, "one mask serves all three gates"


def test_the_test_rows_are_the_start_of_one_run():
    model, long = nn.GRU(4, 6), np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
    bundle = frozen(model, edgemp.Log([RUN[:1], long, RUN]))
    np.testing.assert_array_equal(bundle.test_inputs, long[:32])
    np.testing.assert_allclose(bundle.test_outputs, model(torch.tensor(long[:32]))[0].detach(), atol=1e-5)
    assert len(frozen(model, RUN[:1]).test_inputs) > 1


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 6, 2), nn.Linear(6, 3)
        self.register_buffer("memory", torch.zeros(2, 2, 1, 6))

    def forward(self, x):
        y, (h, c) = self.rnn(x.unsqueeze(0), (self.memory[0], self.memory[1]))
        self.memory[:] = torch.stack([h, c]).detach()
        return self.head(y[0])

    @torch.jit.export
    def reset_memory(self):
        self.memory.zero_()


class History(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.history, self.calls = nn.Linear(12, 3), torch.full((1, 3, 4), 0.5), 0

    def forward(self, x):
        self.calls += 1
        self.history = torch.cat([self.history[:, 1:], x[:, None]], 1)
        return self.head(self.history.flatten(1))


def from_none(m, x):
    y, m.state = m.rnn(x[None], (m.start, -m.start) if m.state is None else m.state)
    return m.fc2(y[0])


def queued(m, x):
    m.frames.append(x)
    padding = [torch.zeros_like(x)] * (3 - len(m.frames))
    return m.mlp(sum(weight * frame for weight, frame in zip((1, 2, 3), [*padding, *m.frames], strict=True)))


def clocked(m, x):
    m.phase += 0.3
    m.last = 0.5 * m.last + m.mlp(x * m.phase.sin())
    return m.last


def with_cell(m, x):
    m.state = m.rnn(x, m.state)
    return m.fc2(m.state[0])


KEPT = {
    "buffers": Buffers,
    "scripted buffers": lambda: through_a_file(Buffers()),
    "history": History,
    "scripted history": lambda: through_a_file(History()),
    "from None": lambda: with_layer(from_none, nn.LSTM(4, 6), state=None, start=torch.rand(1, 1, 6)),
    "a queue that fills": lambda: Model(queued, frames=deque(maxlen=3)),
    "a clock and a filter": lambda: Model(clocked, phase=torch.ones(1), last=torch.zeros(3)),
    "a cell": lambda: with_layer(with_cell, nn.LSTMCell(4, 6), state=None),
}


@pytest.mark.parametrize("kind", KEPT)
def test_a_state_that_the_model_keeps_is_followed_and_left_as_it_was(kind):
    model = KEPT[kind]().eval()
    assert_gives(frozen(model), called(model))


def test_a_used_model_starts_from_where_its_reset_method_puts_it():
    model = through_a_file(Buffers())
    expected, used = called(model), model.memory.clone()
    with pytest.warns(UserWarning, match="reset_memory"):
        assert_gives(frozen(model, None), expected)
    assert torch.equal(model.memory, used)


def test_an_attribute_that_is_only_written_is_no_state():
    def logging(m, x):
        m.last = m.mlp(x)
        m.seen.append(x)
        return m.last

    model = Model(logging, seen=[])
    assert not frozen(model).network.has_state
    assert not model.seen


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 6, 2, batch_first=True), nn.Linear(6, 3)

    def forward(self, x, state: tuple[torch.Tensor, torch.Tensor]):
        y, state = self.rnn(x, state)
        return self.head(y[:, -1]), state


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.GRUCell(4, 6), nn.RNNCell(6, 6)

    def forward(self, observation, command, states):
        h = self.first(torch.cat([observation, command], 1), states[0])
        return {"next": torch.stack([h, y := self.second(h, states[1])]), "action": 2 * y}


@pytest.mark.parametrize("form", ["module", "script", "program"])
def test_a_state_that_is_passed_in_and_returned(form):
    model, zeros = Pair(), (torch.zeros(2, 1, 6), torch.zeros(2, 1, 6))
    forms = {
        "module": lambda: model,
        "script": lambda: through_a_file(model),
        "program": lambda: torch.export.export(model, (torch.zeros(1, 1, 4), zeros)),
    }
    assert_gives(frozen(forms[form]()), stepped(lambda x, state: model(x[None], state), zeros))


@pytest.mark.parametrize("inputs", [ROWS, {"observation": ROWS[:, :3], "command": ROWS[:, 3:]}])
def test_one_tensor_for_several_cells_beside_two_signals(inputs):
    model = Cells()
    expected = stepped(lambda x, state: [*model(x[:, :3], x[:, 3:], state).values()][::-1], torch.zeros(2, 1, 6))
    assert_gives(frozen(model, inputs), expected)


def test_a_bare_cell_answers_with_its_h():
    cell = nn.LSTMCell(4, 6)
    assert_gives(frozen(cell), stepped(lambda x, state: ((state := cell(x, state))[0], state)))


class ByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(4 + 5, 5), nn.Linear(5, 3)

    def forward(self, memory, x):
        memory = 0.8 * memory + self.cell(torch.cat([x, memory], 1)).tanh()
        return self.head(memory), memory


def test_the_user_names_the_state_of_a_cell_that_is_written_by_hand():
    model = ByHand()
    assert_gives(frozen(model, state={"memory": "1"}), stepped(lambda x, state: model(state, x), torch.zeros(1, 5)))
    for state, message in (({"h": "1"}, "arguments are"), ({"memory": "7"}, "outputs are"), (["memory"], "must map")):
        with pytest.raises(edgemp.EdgempError, match=message):
            frozen(model, state=state)


def cleared_now_and_then(m, x):
    m.count += 1
    m.total = m.mlp(x) + (m.total if m.count % 1000 else 0)
    return m.total


def latched(m, x):
    m.first = x if m.first is None else m.first
    return m.mlp(x - m.first)


def mask_held_over_time(m, x):
    return m.fc2(m.rnn(x * nn.functional.dropout(torch.ones_like(x[:1]), 0.2, m.training))[0])


def dropout_between_steps(m, x):
    h, answers = x.new_zeros(x.shape[1], 6), []
    for step in x:
        h = m.drop(m.rnn(step, h))
        answers.append(m.fc2(h))
    return torch.stack(answers)


REFUSED = {
    "dropped state": (lambda: with_layer(dropout_between_steps, nn.GRUCell(4, 6)), "between two steps"),
    "two-way": (lambda: nn.GRU(4, 6, bidirectional=True), "two-way"),
    "mean": (lambda: with_layer(lambda m, x: m.fc2(m.rnn(x)[0].mean(0)), nn.GRU(4, 6)), "mean over time"),
    "centred": (lambda: with_layer(lambda m, x: m.rnn(x - x.flip(0))[0], nn.GRU(4, 6)), "reach other steps only"),
    "counter": (lambda: Model(cleared_now_and_then, count=0, total=torch.zeros(1, 3)), "counter 'count'"),
    "latch": (lambda: Model(latched, first=None), "first step"),
    "held mask": (lambda: with_layer(mask_held_over_time, nn.GRU(4, 6)), "last for many steps"),
    "ensemble": (lambda: [nn.GRU(4, 6), nn.GRU(4, 6)], "ensemble.*state"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_be_stepped_is_refused_with_the_cause(kind):
    build, message = REFUSED[kind]
    with pytest.raises(edgemp.EdgempError, match=message):
        frozen(build())


def test_idle_rows_do_not_hide_a_model_that_looks_ahead():
    with pytest.raises(edgemp.EdgempError, match="reach other steps only"):
        frozen(REFUSED["centred"][0](), np.ones((20, 4)))


def both_last_states(m, x):
    return m.fc2(m.rnn(x)[1][-2:].transpose(0, 1).flatten(1))


WINDOWED = {
    "last step": (lambda m, x: m.fc2(m.drop(m.rnn(x)[0].relu())[:, -1]), LAYERS["lstm"], [True, False]),
    "mean": (lambda m, x: m.fc2(m.rnn(x)[0].mean(1)), LAYERS["relu"], [True] * 3),
    "last c": (lambda m, x: m.rnn(x)[1][1][-1], LAYERS["projected"], [True, False]),
    "two-way": (lambda m, x: m.rnn(x)[0][:, -1], lambda **o: nn.GRU(4, 3, bidirectional=True, **o), [False] * 2),
    "two-way stack": (
        both_last_states,
        lambda **o: nn.GRU(4, 3, 2, bidirectional=True, **o),
        [True, True, False, False],
    ),
    "learned start": (lambda m, x: m.rnn(x, m.fc1.bias.expand(1, len(x), 6))[1][0], LAYERS["gru"], [False]),
    "start from the input": (lambda m, x: m.rnn(x, m.fc1(x[:, 0])[None])[0][:, -1], LAYERS["gru"], []),
}


@pytest.mark.parametrize("kind", WINDOWED)
def test_a_window_has_no_state_and_keeps_only_the_steps_that_are_read(kind):
    forward, layer, every_step = WINDOWED[kind]
    model = with_layer(forward, layer(batch_first=True))
    bundle = frozen(model, WINDOWS[:3])
    assert not bundle.network.has_state
    assert [loop.every_step for loop in bundle.network.every(Recurrence)] == every_step
    assert_gives(bundle, model(torch.tensor(WINDOWS)), WINDOWS)


def test_a_window_with_time_ahead_of_the_batch():
    model = with_layer(lambda m, x: m.fc2(m.rnn(x)[0][-1]), nn.LSTM(4, 6))
    assert_gives(frozen(model, WINDOWS), model(torch.tensor(WINDOWS).transpose(0, 1)), WINDOWS)


def test_a_convolution_feeds_a_recurrent_layer():
    def forward(m, x):
        return m.fc2(m.rnn(m.conv(x.transpose(1, 2)).relu().transpose(1, 2))[0][:, -1])

    model = with_layer(forward, nn.GRU(5, 6, batch_first=True), conv=nn.Conv1d(4, 5, 3))
    assert_gives(frozen(model, WINDOWS), model(torch.tensor(WINDOWS)), WINDOWS)
