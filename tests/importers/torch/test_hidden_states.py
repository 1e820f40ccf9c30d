"""States that a few calls do not show, each stepped beside its bundle."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import edgemp
from edgemp import reference
from edgemp.methods import Method
from tests.importers.models import ROWS, Model
from tests.importers.torch.test_state import RUN, assert_gives, called, frozen, pytestmark, stepped  # noqa: F401


def phase(m, x):
    m.clock = m.clock + 0.3
    return m.mlp(x * m.clock.sin())


def held_since_an_event(m, x):
    m.held = torch.where(x[:, :1] == RUN[3, 0], x, m.held)
    return m.mlp(x + m.held)


def switched_by_an_event(m, x):
    m.is_on = m.is_on | (x[:, :1] == RUN[3, 0])
    return m.mlp(x + m.is_on)


def delayed(m, x):
    y = m.mlp(x + m.third)
    m.first, m.second, m.third = x, m.first, m.second
    return y


def made_by_the_first_call(m, x):
    m.h = m.rnn(x, m.h if hasattr(m, "h") else m.start)
    return m.fc2(m.h)


def in_a_plain_object(m, x):
    m.filter.value.mul_(0.5).add_(x)
    m.distribution = torch.distributions.Normal(m.mlp(m.filter.value), 1)
    return m.distribution.mean


def filled_at_first(m, x):
    m.last, m.count = torch.where(m.count > 0, (m.last + x) / 2, x), m.count + 1
    return m.mlp(m.last)


def zeros(*names):
    return {name: torch.zeros(1, 4) for name in names}


KEPT = {
    phase: lambda: zeros("clock"),
    held_since_an_event: lambda: zeros("held"),
    switched_by_an_event: lambda: {"is_on": torch.zeros(1, 1, dtype=torch.bool)},
    delayed: lambda: zeros("first", "second", "third"),
    made_by_the_first_call: lambda: {"rnn": nn.GRUCell(4, 6), "start": torch.linspace(-1, 1, 6)[None]},
    in_a_plain_object: lambda: {"filter": SimpleNamespace(**zeros("value"))},
    filled_at_first: lambda: zeros("last", "count"),
}


@pytest.mark.parametrize("forward", KEPT)
def test_a_kept_state_is_found_and_left_as_it_was(forward):
    model = Model(forward, **KEPT[forward]()).eval()
    assert_gives(frozen(model), called(model))


def test_a_flag_for_the_first_step_is_not_taken_for_a_mask():
    def forward(m, x):
        m.last, m.started = torch.where(m.started > 0, (m.last + x) / 2, x), torch.ones(1)
        return m.mlp(m.last)

    with pytest.raises(edgemp.EdgempError, match="captured network"):
        frozen(Model(forward, started=torch.zeros(1), **zeros("last")))


class Passed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.cell, self.layer = nn.GRUCell(4, 6), nn.LSTM(4, 6, 2, dropout=0.2)
        self.start = nn.Parameter(torch.randn(1, 6))

    def init_hidden(self, batch):
        return self.start.expand(batch, -1)

    def plain(self, x, h):
        h = self.cell(x, h)
        return 2 * h, h

    def in_a_dict(self, x, state=None):
        y, (h, c) = self.layer(x.view(1, 1, 4), state and (state["h"], state["c"]))
        return y, {"h": h, "c": c}

    def squashed(self, x, h=None):
        h = self.cell(x, h).tanh()
        return 2 * h, h

    def by_keyword(self, x, **rest):
        return self.plain(x, rest.get("h"))

    def forward(self, x, h, c):
        y, (h, c) = self.layer(x[None], (h, c))
        return y[0], h, c


def test_a_passed_state_starts_where_the_model_says():
    model = Passed()
    assert_gives(frozen(model.plain), stepped(model.plain, model.init_hidden(1)))


def test_an_optional_state_is_found_or_refused_but_never_forgotten():
    model = Passed().eval()
    assert_gives(frozen(model.in_a_dict), stepped(model.in_a_dict))
    for method in (model.squashed, model.by_keyword):
        with pytest.raises(edgemp.EdgempError, match="state="):
            frozen(method)
    assert_gives(frozen(model.squashed, state={"h": "1"}), stepped(model.squashed))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_cell():
    cell = nn.GRUCell(4, 6)
    trace = torch.jit.trace(cell, (torch.zeros(1, 4), torch.zeros(1, 6)))
    assert_gives(frozen(trace, state={"hx": "0"}), stepped(lambda x, h: [cell(x, h)] * 2))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_layer_with_dropout_that_was_traced_in_train_mode():
    model, start = Passed(), torch.zeros(2, 2, 1, 6)
    trace = torch.jit.trace(model, (torch.zeros(1, 4), *start), check_trace=False)
    assert_gives(frozen(trace), model.eval().layer(torch.tensor(RUN))[0])


def test_one_layer_for_two_legs_has_a_state_for_each():
    model = Model(lambda m, x: m.drop(m.rnn(x[..., :2])[0] - m.rnn(x[..., 2:])[0]), rnn=nn.GRU(2, 6))
    assert_gives(frozen(model), model(torch.tensor(RUN)))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_row_that_the_model_cuts_into_a_window_has_no_state():
    def forward(m, x):
        m.last = m.rnn(x.view(len(x), -1, 2))[0][:, -1]
        return m.fc2(m.last)

    model = Model(forward, rnn=nn.GRU(2, 6, batch_first=True))
    expected = torch.cat([model(row[None]) for row in torch.tensor(RUN)])
    assert_gives(frozen(model), expected)


def test_images_may_be_the_steps_of_a_run():
    def forward(m, x):
        return m.rnn(m.conv(x.flatten(0, 1)).view(*x.shape[:2], 4))[0]

    model = Model(forward, conv=nn.Conv2d(1, 4, 2), rnn=nn.GRU(4, 6, batch_first=True))
    assert_gives(frozen(model, ROWS.reshape(-1, 1, 2, 2)), model(torch.tensor(RUN).view(1, -1, 1, 2, 2)))


def test_a_state_that_is_read_through_a_view_is_refused():
    def forward(m, x):
        m.history.copy_(torch.cat([m.history[:, 4:], x], 1))
        return m.mlp(x + m.oldest)

    history = torch.zeros(1, 12)
    with pytest.raises(edgemp.EdgempError, match="shares its memory"):
        frozen(Model(forward, history=history, oldest=history[:, :4]))


def test_the_reference_follows_dropout_in_a_convolution_over_a_history():
    def forward(m, x):
        m.history = torch.cat([m.history[..., 1:], x[..., None]], 2)
        return m.fc2(m.drop(m.conv(m.history)).flatten(1))

    model = Model(forward, conv=nn.Conv1d(4, 3, 2), history=torch.zeros(1, 4, 3))
    variance = reference.expected(frozen(model), ROWS[:3], Method()).variance[-1]
    features = model.conv(torch.tensor(ROWS[:3].T)).flatten()
    np.testing.assert_allclose(variance, ((model.fc2.weight * features) ** 2).sum(1).detach() / 3, rtol=1e-4)
