"""The parameter shapes of real models, layer by layer."""

import itertools

Shapes = list[tuple[int, ...]]


def gpt2(width: int, depth: int, vocabulary: int = 50257) -> list[Shapes]:
    block: Shapes = [(width,)] * 4
    for rows, columns in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [(rows * width, columns * width), (columns * width,)]
    return [[(vocabulary, width), (1024, width)], *[block] * depth, [(width,), (width,)]]


def llama_7b() -> list[Shapes]:
    return _llama(width=4096, keys=4096, hidden=11008, depth=32)


def llama_70b() -> list[Shapes]:
    return _llama(width=8192, keys=1024, hidden=28672, depth=80)


def _llama(width: int, keys: int, hidden: int, depth: int, vocabulary: int = 32000) -> list[Shapes]:
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    block = [*attention, *[(hidden, width)] * 2, (width, hidden), (width,), (width,)]
    return [[(vocabulary, width)], *[block] * depth, [(width,), (vocabulary, width)]]


def resnet50() -> list[Shapes]:
    def conv(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    layers, inputs = [conv(3, 64, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        layers.append(conv(inputs, 4 * width, 1))
        for _ in range(blocks):
            layers += [conv(inputs, width, 1), conv(width, width, 3), conv(width, 4 * width, 1)]
            inputs = 4 * width
    return [*layers, [(1000, 2048), (1000,)]]


def _flat(layers: list[Shapes]) -> Shapes:
    return list(itertools.chain.from_iterable(layers))


MODELS: dict[str, Shapes] = {
    "gpt-1m": _flat(gpt2(128, 4, vocabulary=512)),
    "lora": [(8, 1024), (1024, 8)] * 600,
    "resnet50": _flat(resnet50()),
    "distilgpt2": _flat(gpt2(768, 6)),
    "gpt2": _flat(gpt2(768, 12)),
    "gpt-300m": _flat(gpt2(1024, 20)),
}
