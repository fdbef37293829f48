"""Tells the race finder and the log which bytes our own kernels touch, which torch never sees.

A span is an address, a length, whether it is read and whether it is written. As in the kernels'
tables, addresses are taken early and keep no tensor alive. The stream is the one that the driver
is given.
"""

import dataclasses
import functools
import threading

import torch

from shardq8.kernels import cpu, cuda, packets, quantizer
from shardq8.kernels.cuda import driver
from tests.pretend_gpu.log import HOST

_READ, _WRITTEN, _UPDATED = (True, False), (False, True), (True, True)
_launching = threading.local()


def install(module, log):
    launch = driver.Module.launch

    def noting_stream(self, function, blocks, threads, stream, words, as_struct=False):
        _launching.last = stream, words[0]
        launch(self, function, blocks, threads, stream, words, as_struct)

    driver.Module.launch = noting_stream
    for back_end in (cpu, cuda):
        back_end.load = functools.partial(_load, module, log, back_end.load)
        back_end.load_converter = functools.partial(
            _load_converter, module, log, back_end.load_converter
        )


def _declared(module, log, device, name, spans, call, *arguments, writes_table=None):
    """Makes a call that may launch a kernel. A step's kernels also touch their table."""
    _launching.last = None
    result = call(*arguments)
    touched = [(address, length, writes) for address, length, _, writes in spans]
    if device.type == "cpu":
        module.touch(touched, name, HOST, 0)
        log.enter_kernel(name, spans, HOST)
    elif _launching.last:
        stream, table = _launching.last
        of_table = [] if writes_table is None else [(table, 8, writes_table)]
        module.touch([*touched, *of_table], name, device.index, stream)
        log.enter_kernel(name, spans, stream or device.index)
    return result


def _span(module, tensor, use, start=0, count=None):
    """With `count`, a contiguous tensor gives only that run of its elements."""
    if count is None or not tensor.is_contiguous():
        return *module.extent(tensor), *use
    return tensor.data_ptr() + start * tensor.itemsize, count * tensor.itemsize, *use


def _load(module, log, load, variant, device):
    kernel, span = load(variant, device), functools.partial(_span, module)
    declared = functools.partial(_declared, module, log, device)

    def plan(rows):
        start_step, segments = kernel.plan(rows), [segment for segment, *_ in rows]
        runs = [(each.start, each.count) for each in segments]
        steps = [span(each.state["step"], _UPDATED) for each in segments]
        stepped = [
            [span(each.weight, _UPDATED, each.start, each.count)]
            + [span(each.state[field.name], _UPDATED) for field in variant.fields()]
            for each in segments
        ]

        def start(grads, hypers, controls):
            writes = not controls.measuring
            read = [
                span(grad, _READ, first * (grad.numel() != count), count)
                for grad, (first, count) in zip(grads, runs, strict=True)
            ]
            rates = (lr for lr, *_ in hypers if torch.is_tensor(lr) and lr.device == device)
            shared = *rates, controls.clip, controls.loss_scale, controls.found_inf, controls.census
            prepared = [span(each, _READ) for each in shared if each is not None]
            prepared += [(*step[:3], writes) for step in steps]
            counted = [span(controls.census, _UPDATED)] if controls.measuring else []
            arguments = start_step, grads, hypers, controls
            update_rows = declared("shardq8_prepare", prepared, *arguments, writes_table=True)

            def update(first, stop):
                rows = [row for row in range(first, stop) if runs[row][1]]
                spans = [(*each[:3], writes) for row in rows for each in stepped[row]]
                spans += [*(read[row] for row in rows), *counted]
                declared("shardq8_step", spans, update_rows, first, stop, writes_table=False)

            return update

        return start

    return dataclasses.replace(kernel, plan=plan)


def _load_converter(module, log, load, converter, device):
    run = load(converter, device)
    spans_of = _of_packets if isinstance(converter, packets.Coder) else _of_quantizing
    return lambda task: _declared(
        module, log, device, *spans_of(functools.partial(_span, module), task), run, task
    )


def _of_packets(span, task):
    spans = [span(task.packets, _WRITTEN if task.which < packets.Pass.MEAN else _READ)]
    use = {packets.Pass.ENCODE: _READ, packets.Pass.MEAN: _WRITTEN}.get(task.which, _UPDATED)
    for values, start, count, place, step, _ in task.segments:
        if values is not None:
            spans.append(span(values, use, start, count))
        if task.before is not None:
            spans.append(span(task.before, _READ, place, count))
        if step is not None:
            spans.append(span(step, _READ))
    return "shardq8_packets", spans


def _of_quantizing(span, task):
    results = zip(quantizer.Pass, (task.scales, task.codes, task.values), strict=True)
    spans = [span(tensor, _WRITTEN if which is task.which else _READ) for which, tensor in results]
    return "shardq8_quantize", [*spans, span(task.table, _READ)]
