"""The maze study's network. It is so small that an autograd library's overhead would be most of its cost."""

import itertools
import math

import numpy as np

HIDDEN_SIZES = (20, 20)
BETA_1, BETA_2, ADAM_EPSILON = 0.9, 0.999, 1e-8  # TensorFlow's defaults


class Network:
    """A ReLU perceptron with a linear output layer, trained with Adam."""

    def __init__(
        self, inputs: int, outputs: int, learning_rate: float, output_scale: float, rng: np.random.Generator
    ) -> None:
        shapes = list(itertools.pairwise((inputs, *HIDDEN_SIZES, outputs)))
        # Every layer is a view of one vector, so that Adam and the target network's copy each handle a single array.
        self.parameters = np.zeros(sum((fan_in + 1) * fan_out for fan_in, fan_out in shapes))
        self.layers = []
        rest = self.parameters
        for fan_in, fan_out in shapes:
            weight, bias, rest = np.split(rest, [fan_in * fan_out, (fan_in + 1) * fan_out])
            weight[:] = rng.uniform(-1, 1, weight.size) * math.sqrt(6 / (fan_in + fan_out))  # Glorot
            self.layers.append((weight.reshape(fan_in, fan_out), bias))
        weight *= output_scale  # of the last layer

        self.learning_rate, self.updates = learning_rate, 0
        self.first_moment, self.second_moment = np.zeros_like(self.parameters), np.zeros_like(self.parameters)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.activations(inputs)[-1]

    def activations(self, inputs: np.ndarray) -> list[np.ndarray]:
        """The input of each layer, then the network's output."""
        activations = [inputs]
        for weight, bias in self.layers[:-1]:
            activations.append(np.maximum(activations[-1] @ weight + bias, 0.0))
        weight, bias = self.layers[-1]
        return [*activations, activations[-1] @ weight + bias]

    def gradient(self, inputs: np.ndarray, targets: np.ndarray, mask: np.ndarray | float = 1.0) -> np.ndarray:
        """Of half the squared error, summed over the outputs where `mask` is 1 and averaged over the batch."""
        *layer_inputs, outputs = self.activations(inputs)
        error = mask * (outputs - targets) / len(inputs)
        gradients: list[np.ndarray] = []
        for (weight, _), layer_input in zip(reversed(self.layers), reversed(layer_inputs), strict=True):
            gradients = [(layer_input.T @ error).ravel(), error.sum(axis=0), *gradients]
            if layer_input is not inputs:
                error = (error @ weight.T) * (layer_input > 0)
        return np.concatenate(gradients)

    def fit(self, inputs: np.ndarray, targets: np.ndarray, mask: np.ndarray | float = 1.0) -> None:
        """One step of Adam. As in TensorFlow, the bias correction is folded into the step size."""
        gradient = self.gradient(inputs, targets, mask)
        self.updates += 1
        self.first_moment += (1 - BETA_1) * (gradient - self.first_moment)
        self.second_moment += (1 - BETA_2) * (gradient**2 - self.second_moment)
        step_size = self.learning_rate * math.sqrt(1 - BETA_2**self.updates) / (1 - BETA_1**self.updates)
        self.parameters -= step_size * self.first_moment / (np.sqrt(self.second_moment) + ADAM_EPSILON)
