from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from numpy_gpt.backend import Array
from numpy_gpt.errors import UsageError, require_integer
from numpy_gpt.layers import Initializer, Layer, LayerNorm, Linear, Sequential, Shortcut
from numpy_gpt.layers.activations import make_activation


class DeepNetwork(Layer):
    """A plain stack of linear layers and activations, for watching gradients vanish (Raschka's chapter 4).

    Forward    x  = activation(linear(x))        for each layer in turn; with shortcuts, x + that
    Backward   dx = layer.backward(dx)           for each layer, last first

    `sizes` lists the input's width, then each layer's. A shortcut goes round each layer that keeps its
    width, and `layer_norm` puts a LayerNorm before each linear layer. Used in lessons/08_shortcuts.py.
    """

    def __init__(
        self,
        sizes: Sequence[int] = (3, 3, 3, 3, 3, 1),
        *,
        shortcuts: bool = False,
        layer_norm: bool = False,
        activation: str = "gelu_tanh",
        seed: int = 0,
        dtype: Any = "float32",
        init: str = "xavier",
    ) -> None:
        super().__init__()
        if len(sizes) < 2:
            raise UsageError("sizes needs the input's width and at least one layer's.")
        for size in sizes:
            require_integer("Each size", size)
        source = Initializer(seed, dtype, init)
        self.layers: list[Layer] = []
        for d_in, d_out in pairwise(sizes):
            norm = {"norm": LayerNorm(d_in, init=source)} if layer_norm else {}
            layer = Sequential(
                **norm, linear=Linear(d_in, d_out, init=source), activation=make_activation(activation)
            )
            self.layers.append(Shortcut(layer) if shortcuts and d_in == d_out else layer)

    @property
    def linears(self) -> list[Linear]:
        """The linear layers, first to last, with or without shortcuts round them."""
        return [layer for layer in self.named_layers().values() if isinstance(layer, Linear)]

    def forward(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer.forward(x)
        return x

    def backward(self, dy: Array) -> Array:
        for layer in reversed(self.layers):
            dy = layer.backward(dy)
        return dy
