import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState

import hlokiln
from tests.hlokiln.adapters.support import CountingClient, assert_same, normal

X, Y = normal(16, 4), normal(16, 2)


def test_linen_with_optax(server):
    model = linen.Sequential([linen.Dense(8), linen.tanh, linen.Dense(2)])

    def step(state, x, y):
        loss, gradients = jax.value_and_grad(lambda p: optax.l2_loss(model.apply(p, x), y).mean())(state.params)
        return state.apply_gradients(grads=gradients), loss

    parameters = jax.jit(model.init)(jax.random.key(0), X)
    theirs = TrainState.create(apply_fn=None, params=parameters, tx=optax.adam(0.01))
    ours = jax.tree.map(jnp.array, theirs)
    fast, reference = hlokiln.jit(step, url=server.url, donate_argnums=0), jax.jit(step)
    for _ in range(5):
        (ours, our_loss), (theirs, their_loss) = fast(ours, X, Y), reference(theirs, X, Y)
    assert_same((ours, our_loss), (theirs, their_loss))


class Network(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.tied = self.first

    def __call__(self, x):
        return self.tied(self.dropout(self.norm(self.first(x))))[:, :2]


def _state(*objects):
    def plain(leaf):
        return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf

    return [plain(leaf) for leaf in jax.tree.leaves(nnx.state(objects))]


def test_nnx_state_is_written_back(server):
    def step(model, x, y, *, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: optax.l2_loss(model(x), y).mean())(model)
        optimizer.update(model, gradients)
        return loss

    def train(step):
        model = Network(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        return model, ([step(model, X, Y, optimizer=optimizer) for _ in range(4)], _state(model, optimizer))

    client = CountingClient(server.url)
    model, ours = train(hlokiln.jit(step, client=client, donate_argnums=0))
    assert_same(ours, train(nnx.jit(step))[1])
    assert len(client.modules) == 1

    # Changing the mode makes a new signature. State that a call does not change is not among the module's results.
    predict = hlokiln.jit(lambda model, x: model(x), client=client)
    assert (predict(model, X) != predict(model, X)).any()
    model.eval()
    assert_same(predict(model, X), model(X))
    assert len(predict.lower(model, X).compile().artifact.signature["results"]) == 1


def test_an_object_that_is_no_pytree_is_written_back_too(jit):
    class Counter(nnx.Pytree, pytree=False):
        def __init__(self):
            self.count = nnx.Variable(jnp.int32(0))

    @jit
    def add(counter, amount):
        counter.count[...] += amount

    counter = Counter()
    add(counter, 2), add(counter, 3)
    assert counter.count[...] == 5
