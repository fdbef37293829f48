"""Tells the race finder which bytes our own kernels touch, since torch never sees them run.

A span is an address, a length, and whether it is written. As in the kernels' tables, addresses are
taken early and keep no tensor alive. The stream is the one that the driver is given.
"""

import dataclasses
import functools
import threading

import torch

from shardq8.kernels import cpu, cuda, packets, quantizer
from shardq8.kernels.cuda import driver

_HOST = -1
_launching = threading.local()


def install(module):
    launch = driver.Module.launch

    def noting_stream(self, function, blocks, threads, stream, words, as_struct=False):
        _launching.last = stream, words[0]
        launch(self, function, blocks, threads, stream, words, as_struct)

    driver.Module.launch = noting_stream
    for back_end in (cpu, cuda):
        back_end.load = functools.partial(_load, module, back_end.load)
        back_end.load_converter = functools.partial(
            _load_converter, module, back_end.load_converter
        )


def _declared(module, device, name, spans, call, *arguments, writes_table=None):
    """Makes a call that may launch a kernel. A step's kernels also touch their table."""
    _launching.last = None
    result = call(*arguments)
    if device.type == "cpu":
        module.touch(spans, name, _HOST, 0)
    elif _launching.last:
        stream, table = _launching.last
        of_table = [] if writes_table is None else [(table, 8, writes_table)]
        module.touch([*spans, *of_table], name, device.index, stream)
    return result


def _span(module, tensor, writes, start=0, count=None):
    """With `count`, a contiguous tensor gives only that run of its elements."""
    if count is None or not tensor.is_contiguous():
        return *module.extent(tensor), writes
    return tensor.data_ptr() + start * tensor.itemsize, count * tensor.itemsize, writes


def _load(module, load, variant, device):
    kernel, span = load(variant, device), functools.partial(_span, module)
    declared = functools.partial(_declared, module, device)

    def plan(rows):
        start_step, segments = kernel.plan(rows), [segment for segment, *_ in rows]
        runs = [(each.start, each.count) for each in segments]
        steps = [span(each.state["step"], True) for each in segments]
        stepped = [
            [span(each.weight, True, each.start, each.count)]
            + [span(each.state[field.name], True) for field in variant.fields()]
            for each in segments
        ]

        def start(grads, hypers, controls):
            writes = not controls.measuring
            read = [
                span(grad, False, first * (grad.numel() != count), count)
                for grad, (first, count) in zip(grads, runs, strict=True)
            ]
            rates = (lr for lr, *_ in hypers if torch.is_tensor(lr) and lr.device == device)
            shared = *rates, controls.clip, controls.loss_scale, controls.found_inf, controls.census
            prepared = [span(each, False) for each in shared if each is not None]
            prepared += [(*step[:2], writes) for step in steps]
            counted = [span(controls.census, True)] if controls.measuring else []
            arguments = start_step, grads, hypers, controls
            update_rows = declared("shardq8_prepare", prepared, *arguments, writes_table=True)

            def update(first, stop):
                rows = [row for row in range(first, stop) if runs[row][1]]
                spans = [(*each[:2], writes) for row in rows for each in stepped[row]]
                spans += [*(read[row] for row in rows), *counted]
                declared("shardq8_step", spans, update_rows, first, stop, writes_table=False)

            return update

        return start

    return dataclasses.replace(kernel, plan=plan)


def _load_converter(module, load, converter, device):
    run = load(converter, device)
    spans_of = _of_packets if isinstance(converter, packets.Coder) else _of_quantizing
    return lambda task: _declared(
        module, device, *spans_of(functools.partial(_span, module), task), run, task
    )


def _of_packets(span, task):
    spans = [span(task.packets, task.which < packets.Pass.MEAN)]
    for values, start, count, place, step, _ in task.segments:
        if values is not None:
            spans.append(span(values, task.which != packets.Pass.ENCODE, start, count))
        if task.before is not None:
            spans.append(span(task.before, False, place, count))
        if step is not None:
            spans.append(span(step, False))
    return "shardq8_packets", spans


def _of_quantizing(span, task):
    results = zip(quantizer.Pass, (task.scales, task.codes, task.values), strict=True)
    spans = [span(tensor, which is task.which) for which, tensor in results]
    return "shardq8_quantize", [*spans, span(task.table, False)]
