"""Takes whole gradients from autograd, and leaves each rank its rows of their mean."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardq8._compat import fsdp_private, torch_private
from shardq8.optim import background
from shardq8.parallel.fsdp.gathering import Gatherer
from shardq8.parallel.fsdp.itinerary import Event, Kind
from shardq8.parallel.fsdp.rows import RowSplit
from shardq8.parallel.fsdp.sums import Fp32Sums
from shardq8.parallel.fsdp.tensors import IS_ZEROED, UNREDUCED
from shardq8.parallel.fsdp.units import Unit, Weight
from shardq8.parallel.hooks import HomeStream


class Backward:
    """Follows one model's backward passes, and reduces each unit's gradients once it has them.

    Autograd calls `take_or_expect` or `receive` with gradients, and `_end` after the pass.
    """

    def __init__(self, gatherer: Gatherer) -> None:
        split = gatherer.split
        self._split, self._streams, self._gatherer = split, split.streams, gatherer
        self._usage, self.fp32_sums = Usage(split), Fp32Sums(split)
        self._home = HomeStream()
        """The stream of the parameters' autograd nodes, on which all reductions start."""
        self._home.move_to_current(None if split.device.type == "cpu" else split.device)
        self.root: Unit | None = None
        """The root unit is reduced last, so each rank may use any of its weights at any time."""
        self.replicated: list[Tensor] = []
        """The parameters that are not sharded: scalars, and those added after sharding."""
        self.max_norms: list[MaxNorm] = []
        self.syncs = self.forward_synced = True
        self.is_running = False
        """Whether a pass has begun and not ended. After one that raised, `recover` ends it."""
        self._with_unreduced: set[Unit] = set()
        self._used_replicated: set[Tensor] = set()
        self._passes: set[int] = set()
        self._has_gradients = False
        self._waiting: set[Unit] = set()
        self._reduced: dict[Unit, None] = {}
        self._used: set[Weight] = set()
        self._had_no_grad: set[Weight] = set()

    def begin(self) -> None:
        """Notes that a pass is running. Every hook calls this, since any may be the first."""
        if (number := torch_private.backward_id()) not in self._passes and number != -1:
            if not self._passes:
                self._split.may_be_written = True
            self._passes.add(number)
            self.is_running = True
            torch_private.after_backward(self._end)

    def take_or_expect(
        self, unit: Unit, indices: Sequence[int], grads: Sequence[Tensor | None]
    ) -> bool:
        """Takes the gradients of one forward call of a unit if it can, and returns whether it did.

        Otherwise autograd holds them whole until it has added those of the unit's other calls,
        and passes each sum to `receive`. A user's hook and `autograd.grad` need those sums.
        """
        self.begin()
        self._waiting.add(unit)
        weights = [unit.weights[index] for index in indices]
        if unit.awaited or not (self._home.is_current and all(map(_will_just_accumulate, weights))):
            unit.awaited.update(indices)
            return False
        self._has_gradients = True
        for weight, grad in zip(weights, grads, strict=True):
            if grad is not None and weight.trains:
                _add_to_pending(weight, grad)
        if unit is not self.root:
            self._complete(unit)
        return True

    def receive(self, weight: Weight, grad: Tensor | None) -> None:
        unit = weight.unit
        if grad is None and weight.index not in unit.awaited:
            return
        self.begin()
        self._has_gradients = True
        self._waiting.add(unit)
        if grad is not None and weight.trains:
            _add_to_pending(weight, grad)
            _run_hooks_after_accumulating(weight)
        if weight.index in unit.awaited:
            unit.awaited.remove(weight.index)
            if not unit.awaited and unit is not self.root:
                self._complete(unit)

    def note_replicated(self, param: Tensor) -> None:
        self.begin()
        self._has_gradients = True
        self._used_replicated.add(param)

    @property
    def reduces(self) -> bool:
        """Whether this pass is reduced: unless its forward and backward are in `no_sync()`."""
        return self.syncs or self.forward_synced

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        # Whole gradients would not fit on the GPU of a model that is offloaded.
        before, syncs = self.syncs, self._split.bus is not None
        self.syncs = self.forward_synced = syncs
        try:
            yield
        finally:
            self.syncs = before

    def _complete(self, unit: Unit) -> None:
        self._waiting.discard(unit)
        unit.awaited.clear()
        if unit.call is None:
            unit.wholes = None
        if not self.reduces:
            self._keep_unreduced(unit)
            return
        trained = "".join("01"[weight.trains] for weight in unit.weights)
        description = f"backward through {unit.name}"
        self._split.announce_event(Event(Kind.REDUCE, description, unit.number, trained))
        self.reduce(unit)

    def _keep_unreduced(self, unit: Unit) -> None:
        for weight in unit.weights:
            grad, weight.pending = weight.pending, None
            if grad is not None:
                self.add_unreduced(weight, grad)

    def add_unreduced(self, weight: Weight, grad: Tensor) -> None:
        """Keeps a whole local gradient on the weight's `grad`, so that `zero_grad` drops it too."""
        with fsdp_private.bookkeeping():
            if weight.stored_grad is None:
                weight.stored_grad = weight.param.with_rows(torch.zeros_like(weight.rows))
                vars(fsdp_private.rows_in(weight.stored_grad))[IS_ZEROED] = True
            held = vars(fsdp_private.rows_in(weight.stored_grad))
            if (earlier := held.get(UNREDUCED)) is not None and self.fp32_sums.covers(weight):
                earlier = earlier.float()
            held[UNREDUCED] = grad.detach() if earlier is None else earlier + grad
        self._with_unreduced.add(weight.unit)

    def has_unreduced(self) -> bool:
        grads = (weight.stored_grad for unit in self._with_unreduced for weight in unit.weights)
        return any(
            grad is not None and UNREDUCED in vars(fsdp_private.rows_in(grad)) for grad in grads
        )

    def reduce(self, unit: Unit) -> None:
        """Starts the reduce-scatter of all trainable weights, with zeros for the unused ones."""
        self._with_unreduced.discard(unit)
        self._reduced[unit] = None
        by_dtype = defaultdict(list)
        for weight in unit.weights:
            if weight.trains:
                by_dtype[weight.rows.dtype].append(weight)
        with fsdp_private.bookkeeping():
            for weights in by_dtype.values():
                earlier = [fsdp_private.GRAD.__get__(weight.param) for weight in weights]
                pairs = list(zip(weights, earlier, strict=True))
                widening = {w.index for w, s in pairs if self.fp32_sums.prepare_to_add(w, s)}
                wholes = {w.index: self._take_whole_gradient(w, stored) for w, stored in pairs}
                means = unit.carrier.reduce(wholes, earlier, widening)
                for (weight, stored), mean in zip(pairs, means, strict=True):
                    if stored is None:
                        fsdp_private.GRAD.__set__(weight.param, mean)
                        self._had_no_grad.add(weight)

    def _take_whole_gradient(self, weight: Weight, stored: Tensor | None) -> Tensor:
        grad, weight.pending = weight.pending, None
        if stored is not None:
            earlier = vars(fsdp_private.rows_in(stored)).pop(UNREDUCED, None)
            grad = grad if earlier is None else earlier if grad is None else earlier + grad
        if grad is None:
            return weight.rows.new_zeros(
                fsdp_private.shape_of(weight.param), device=self._split.device
            )
        self._used.add(weight)
        return grad if grad.dtype == weight.rows.dtype else grad.to(weight.rows.dtype)

    def _end(self) -> None:
        if not self.is_running:
            return
        if self._has_gradients:
            self._finish_gradients()
        if self._has_gradients and self.reduces:
            self._finish_reductions()
        self._finish_pass()

    def _finish_gradients(self) -> None:
        left = set(self._waiting)
        if self.reduces:
            left |= self._with_unreduced
            if self.root is not None and any(weight.trains for weight in self.root.weights):
                left.add(self.root)
        for unit in sorted(left, key=lambda unit: -unit.number):
            self._complete(unit)
        if not self.reduces:
            return
        self._split.announce_event(Event(Kind.END_OF_BACKWARD, "the end of backward"))
        self._gatherer.after_backward()
        self._streams.wait_for_reductions()
        weights = [w for unit in self._reduced for w in unit.weights if w.trains]
        replicated = [param for param in self.replicated if param.requires_grad]
        here = [weight in self._used for weight in weights]
        here += [p in self._used_replicated and p.grad is not None for p in replicated]
        anywhere = self._usage.on_any_rank(here)
        for weight, is_used in zip(weights, anywhere, strict=False):
            if not is_used and weight in self._had_no_grad:
                weight.stored_grad = None
        flags = anywhere[len(weights) :]
        self._average([param for param, is_used in zip(replicated, flags, strict=True) if is_used])
        self._used_replicated.clear()
        for each in self.max_norms:
            each.apply_for_all_ranks()

    @torch.no_grad()
    def _average(self, params: Sequence[Tensor]) -> None:
        by_dtype = defaultdict(list)
        for param in params:
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            by_dtype[param.dtype].append(param.grad)
        for grads in by_dtype.values():
            flat = torch.cat([grad.reshape(-1) for grad in grads]) / self._split.world.size
            if flat.numel():
                self._split.world.all_reduce(flat)
            for grad, mean in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
                grad.copy_(mean.view_as(grad))

    def before_reading_gradients(self) -> None:
        if torch_private.in_backward():
            self._streams.wait_for_reductions()
            self._split.wait_for_copies()
        else:
            self.recover()

    def recover(self) -> None:
        """Ends a pass that has raised, and drops the gradients that it had not yet reduced."""
        if self.is_running:
            for unit in self._waiting:
                for weight in unit.weights:
                    weight.pending = None
            self._gatherer.after_backward()
            self._finish_reductions()
            self._finish_pass()

    def _finish_reductions(self) -> None:
        self._streams.finish_reductions()
        self._reduced, self._used, self._had_no_grad = {}, set(), set()

    def _finish_pass(self) -> None:
        for unit in self._waiting:
            unit.awaited.clear()
        self.is_running, self._has_gradients = False, False
        self._passes, self._waiting = set(), set()
        self._gatherer.hold_for_backward(())
        self.fp32_sums.after_backward()
        if self.root is not None and self.root.call is None:
            self.root.wholes = None
        self._streams.wait_for_reductions()
        self._streams.free_last_gather()
        self._split.wait_for_copies()


def _will_just_accumulate(weight: Weight) -> bool:
    has_hooks = any(weight.hooks) or any(weight.hooks_after_accumulating)
    return not has_hooks and weight.trains and fsdp_private.will_run(weight.accumulator)


def _add_to_pending(weight: Weight, grad: Tensor) -> None:
    grad = grad.to_dense() if grad.is_sparse else grad
    grad = grad if grad.dtype == weight.rows.dtype else grad.to(weight.rows.dtype)
    weight.pending = grad if weight.pending is None else weight.pending + grad


def _run_hooks_after_accumulating(weight: Weight) -> None:
    """As under DDP, the hooks see this rank's own gradient, and their changes are reduced."""
    hooks = [hook for each in weight.hooks_after_accumulating for hook in each.values()]
    if hooks and weight.pending is not None:
        weight.pending, weight.shows_pending = weight.pending.clone(), True
        try:
            for hook in hooks:
                hook(weight.param)
        finally:
            weight.shows_pending = False


class Usage:
    """Finds the parameters that no rank used in a backward pass, which must keep `grad=None`.

    A rank that used them all knows the answer, and does not wait for the device. Once every rank
    has left some out, they compare on the host instead, for as long as any rank leaves any out.
    """

    def __init__(self, split: RowSplit) -> None:
        self._world, self._device = split.world, split.device
        self._compares_on_the_host = False

    def on_any_rank(self, here: Sequence[bool]) -> Sequence[bool]:
        """Given which parameters this rank used, returns which any rank used. A collective."""
        if self._compares_on_the_host:
            notes = set(self._world.meet("backward()", "".join("01"[each] for each in here)))
            self._compares_on_the_host = any("0" in note for note in notes)
            return ["1" in digits for digits in zip(*notes, strict=True)]
        if all(here):
            self._world.all_reduce(torch.ones(len(here) + 1, device=self._device))
            return here
        counts = torch.tensor([*here, False], dtype=torch.float32, device=self._device)
        self._world.all_reduce(counts)
        *anywhere, has_complete_rank = (count > 0 for count in counts.tolist())
        self._compares_on_the_host = not has_complete_rank
        return anywhere


class MaxNorm:
    """Applies an embedding's `max_norm` to the rows that any of the ranks has looked up."""

    def __init__(self, module: nn.Embedding | nn.EmbeddingBag, weight: Weight) -> None:
        self._module, self._weight = module, weight
        self._looked_up = torch.zeros(module.num_embeddings, device=weight.split.device)

    def note_lookup(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        indices = args[0] if args else kwargs["input"]
        self._looked_up.index_fill_(0, indices.reshape(-1).to(self._looked_up.device).long(), 1)

    def apply_for_all_ranks(self) -> None:
        bound, split, rows = self._module.max_norm, self._weight.split, self._weight.rows
        with fsdp_private.bookkeeping():
            split.world.all_reduce(self._looked_up)
            if bound is not None:
                split.wait_for_copies()
                background.wait_for([rows])
                norms = torch.linalg.vector_norm(rows, self._module.norm_type, 1)
                shrinks = (split.own_rows(self._looked_up).to(rows.device) > 0) & (norms > bound)
                rows.mul_(torch.where(shrinks, bound / (norms + 1e-7), 1)[:, None])
                split.may_be_written = True
            self._looked_up.zero_()
