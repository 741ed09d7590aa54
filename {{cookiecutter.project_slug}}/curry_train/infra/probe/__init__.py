"""The probe runs each experiment once, when a check first asks for it. Checks only judge what it measured."""

import gc
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, default_collate

from ..core.batches import device_of, fields, size, take, transform
from ..core.errors import unknown
from ..core.seeding import seed_all
from ..core.wrappers import unwrap
from ..findings import Skip
from ..probe.sandbox import gradients_kept
from .scan import Scan
from .terms import Term, find_terms
from .trace import Op, Trace
from .trial import Trial, duplicate, fit, rates_ahead, speed_up

T = TypeVar("T")
Step = Callable[[Any, Any], Tensor]
COSTLY = 1e9  # multiplications in a forward pass, above which experiments are kept few and short


def make_step(loss_fn: Callable[[Any, Any], Tensor] | None, step: Step | None) -> Step:
    if step is not None and loss_fn is None:
        return step
    if loss_fn is None or step is not None:
        raise TypeError("pass either loss_fn(output, target) or step(model, batch)")

    def supervised(model: nn.Module, batch: Any) -> Tensor:
        if not isinstance(batch, list | tuple) or len(batch) != 2:
            raise TypeError("loss_fn needs (input, target) batches; for any other kind pass step(model, batch)")
        return loss_fn(model(batch[0]), batch[1])

    return supervised


def declared(model: nn.Module, pretrained: bool | Iterable[str]) -> dict[str, nn.Module]:
    """The submodules that the user says are trained."""
    modules = dict(model.named_modules())
    names = [""] if pretrained is True else [pretrained] if isinstance(pretrained, str) else list(pretrained or ())
    for name in set(names) - set(modules):
        raise unknown("pretrained submodule", name, modules)
    return {name: modules[name] for name in names}


def measurement(measure: Callable[..., T]) -> Callable[..., T]:
    """Make a function of the probe run once, however many checks call it."""

    @wraps(measure)
    def cached(probe: "Probe", *args: Any) -> T:
        if (measure, args) not in probe._measured:
            probe._measured[measure, args] = measure(probe, *args)
        return probe._measured[measure, args]

    return cached


def graph_leaves(loss: Tensor) -> list[Tensor]:
    """Every tensor that backward() would give a gradient, registered or not."""
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return [node.variable for node in nodes if hasattr(node, "variable")]


class Probe:
    """Use it inside a sandbox: it changes the model freely, and calls `rewind` to get the weights back."""

    def __init__(
        self,
        model: nn.Module,
        train_data: Iterable[Any],
        step: Step,
        rewind: Callable[[], None],
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        val_data: Iterable[Any] | None = None,
        pretrained: bool | Iterable[str] = False,
        resumed: bool = False,
        num_classes: int | None = None,
    ) -> None:
        self.model, self._wrapped, self._step, self._rewind = unwrap(model), model, step, rewind
        self.train_data, self.val_data, self.scheduler, self._optimizer = train_data, val_data, scheduler, optimizer
        self.resumed, self.num_classes = resumed, num_classes
        self.measurements: dict[str, Any] = {}  # figures for the report
        self.stopped = False  # an error is already known, so trial runs would only show its consequences
        self._seed = int(torch.randint(2**31, ()))
        self._measured: dict[Any, Any] = {}
        self._lazy = [p for p in model.parameters() if nn.parameter.is_lazy(p)]
        self.train = Scan(train_data, "training")
        if not self.train.batches:
            raise ValueError("the training data yields no batches")
        self.batch = self.on_device(self.train.batches[0])
        self.declared = declared(self.model, pretrained)
        self.trained = {p for module in self.declared.values() for p in module.parameters()}
        self.trained |= {p for p in self.model.parameters() if resumed or getattr(p, "loaded", False)}
        if not self.model.training:  # otherwise keep the user's mix, such as frozen norms in eval mode
            model.train()
        if self._lazy:
            with suppress(Exception):  # the traced run reports it
                self.step(self.batch)
        if optimizer and optimizer.param_groups[0].get("maximize"):
            self._step = lambda model, batch: -step(model, batch)

    def on_device(self, batch: Any) -> Any:
        return transform(lambda t: t.to(device_of(self.model)), batch)

    def step(self, batch: Any) -> Tensor:
        """The user's step, on a copy of the batch."""
        return self._step(self._wrapped, transform(Tensor.clone, batch))

    def run(self, batch: Any, watch: Callable[[Op], Any] | None = None, samples: bool = False, seed: int = 0) -> Trace:
        """Trace the step, with the same random draws for the same seed."""
        batch = transform(Tensor.clone, self.on_device(batch))
        seed_all(self._seed + seed)
        return Trace(self.model, batch, watch, samples).record(lambda: self._step(self._wrapped, batch))

    @cached_property
    def attempt(self) -> Trace:
        """The step on the first batch, in train mode, whether or not it worked."""
        return self.run(self.batch, samples=True)

    @property
    def trace(self) -> Trace:
        """The same, for checks that need a working step."""
        if not isinstance(self.attempt.result, Tensor) or self.attempt.result.numel() != 1:
            raise Skip("the step gave no scalar loss")
        return self.attempt

    @cached_property
    def loss(self) -> float:
        if not math.isfinite(loss := float(self.trace.result.detach())):
            raise Skip("the loss is not finite")
        return loss

    @cached_property
    def terms(self) -> list[Term]:
        return find_terms(self.trace)

    def other_runs(self, count: int) -> Iterator[Trace]:
        """The step on further batches, to confirm what the first one suggests."""
        for seed, batch in zip(range(1, count + 1), itertools.cycle(self.train.batches[1:] or self.train.batches)):
            if (trace := self.run(batch, seed=seed)).failure is None:
                yield trace

    @cached_property
    def leaves(self) -> list[Tensor]:
        return graph_leaves(self.trace.result)

    def gradient_norms(self, trace: Trace) -> dict[Tensor, float]:
        """Back-propagate one run. A parameter that it does not reach is left out."""
        if not trace.result.requires_grad:
            raise Skip("the loss is not tied to the graph")
        with gradients_kept(tensors := {*graph_leaves(trace.result), *self.parameters.values()}):
            trace.result.backward()
            found = {
                t: t.grad.coalesce().values() if t.grad.is_sparse else t.grad for t in tensors if t.grad is not None
            }
            return {t: float(torch.linalg.vector_norm(g if g.is_complex() else g.float())) for t, g in found.items()}

    @cached_property
    def backward_failure(self) -> Exception | None:
        try:
            self._gradients = self.gradient_norms(self.trace)
        except RuntimeError as failure:
            return failure
        return None

    @property
    def gradients(self) -> dict[Tensor, float]:
        """Each parameter's gradient norm on the first batch."""
        if self.backward_failure:
            raise Skip("the backward pass raises")
        return self._gradients

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The trainable parameters by name, with any that only the optimizer knows."""
        named: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        for index, p in enumerate(self.optimized):
            named.setdefault(p, f"the optimizer's parameter {index}")
        return {name: p for p, name in named.items() if p.requires_grad and not nn.parameter.is_lazy(p)}

    @cached_property
    def optimized(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]] if self._optimizer else []

    @property
    def optimizer(self) -> Optimizer:
        if self._optimizer is None:
            raise Skip("no optimizer was given")
        return self._optimizer

    @cached_property
    def val(self) -> Scan:
        if self.val_data is None:
            raise Skip("no validation data was given")
        return Scan(self.val_data, "validation")

    @property
    def scans(self) -> list[Scan]:
        return [self.train] if self.val_data is None else [self.train, self.val]

    @cached_property
    def stacked(self) -> bool:
        """Whether axis 0 of a batch is certainly the examples, and not time or the nodes of a graph."""
        loader, shapes = self.train_data, [t.shape for t in fields(self.batch).values() if t.ndim]
        if not isinstance(loader, DataLoader) or loader.batch_size != size(self.batch):
            return False
        return loader.collate_fn is default_collate or all(shape[1:2] != shape[:1] for shape in shapes)

    def is_fresh(self, op: Op) -> bool:
        return not self.trained.intersection(op.weights)

    @cached_property
    def costly(self) -> bool:
        return self.trace.work > COSTLY

    @measurement
    def few(self, count: int) -> Any:
        """The first examples of the first batch; or all of it, if the step cannot run on a part."""
        part = take(self.batch, count)
        if size(part) < size(self.batch):
            with suppress(Exception):
                if self.step(part).isfinite():
                    return part
        return self.batch

    @contextmanager
    def inference(self, training: bool = False) -> Iterator[None]:
        """Eval mode with no gradients, and with noise in all-zero weights, which would hide how the model is wired."""
        modes = {module: module.training for module in self.model.modules()}
        self._wrapped.train(training)
        try:
            with torch.no_grad():
                seed_all(self._seed)
                for p in self._zeros:
                    p.data.normal_(std=0.05)
                torch.clear_autocast_cache()
                yield
        finally:
            for p in self._zeros:
                p.data.zero_()
            torch.clear_autocast_cache()
            for module, mode in modes.items():
                module.training = mode

    @cached_property
    def _zeros(self) -> list[Tensor]:
        return [p for p in self.parameters.values() if p.numel() and not p.flatten()[0] and not p.any()]

    @cached_property
    def rates(self) -> list[list[float]]:
        """Each group's learning rate over the schedule, through its warm-up."""
        return rates_ahead(self.optimizer, self.scheduler)

    def _fit(self, batches: list[Any], own: bool, done: Callable[[list[float]], bool]) -> Trial:
        if self.stopped:
            raise Skip("an error was already found")
        if not any(map(math.isfinite, self.gradients.values())):
            raise Skip("there are no finite gradients")
        if self.costly:
            gc.collect()  # earlier traces are cycles, and hold their outputs until then
        if own:
            optimizer, _ = duplicate(self.optimizer)
            for group, peak in zip(optimizer.param_groups, map(max, zip(*self.rates))):
                group.update({"lr": peak} if group.get("lr") is not None else {}, maximize=False)
        else:
            sparse = any(op.kwargs.get("sparse") for op in self.trace.layers)
            plain = torch.optim.Adagrad if sparse else torch.optim.Adam
            optimizer = plain(self.parameters.values(), lr=1e-2 if sparse else 1e-3, eps=1e-7)
        speed_up(optimizer)

        def loss(batch: Any) -> Tensor:
            seed_all(self._seed)  # the same dropout and noise each time, so that one batch is one target
            return self.step(batch)

        lazy = {p: p.detach().clone() for p in self._lazy if not nn.parameter.is_lazy(p)}  # too new to rewind
        try:
            with gradients_kept({*self.parameters.values(), *self.leaves}):
                return fit(self.parameters, optimizer, (lambda b=b: loss(b) for b in batches), done)
        finally:
            self._rewind()
            for p, values in lazy.items():
                p.data.copy_(values)

    @cached_property
    def handful(self) -> Any:
        """The examples to overfit: eight, or as few as two if each is costly."""
        each = self.trace.work / max(size(self.batch), 1)
        return self.few(int(min(8, max(2, 8 * COSTLY / max(each, 1)))))

    @cached_property
    def costly_to_fit(self) -> bool:
        return self.trace.work * size(self.handful) > COSTLY * size(self.batch)

    @measurement
    def overfit(self, own: bool, drop: float) -> Trial:
        """Steps on a few examples until their loss drops: with the user's optimizer at its peak rate, or with Adam."""

        def done(losses: list[float]) -> bool:
            enough = 0 if self.costly_to_fit and len(losses) > 3 else drop
            return len(losses) > 2 and losses[-1] < losses[0] - enough * abs(losses[0])

        steps = (4 if self.trained else 12) if self.costly_to_fit else 20 if own or self.trained else 300
        return self._fit([self.handful] * steps, own, done)

    @property
    def adam_trial(self) -> Trial:
        """The longer run, which does not depend on the user's optimizer."""
        return self.overfit(False, 0.5)

    @property
    def trial(self) -> Trial:
        """The overfitting run that is closest to real training."""
        return self.overfit(True, 0.25) if self._optimizer else self.adam_trial

    @cached_property
    def rehearsal(self) -> Trial:
        """The first real batches, with the user's optimizer at its peak rate."""
        batches = itertools.islice(itertools.cycle(self.train.batches), 8)
        return self._fit([self.on_device(batch) for batch in batches], True, lambda losses: len(losses) == 8)
