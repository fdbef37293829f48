"""The parameter shapes of real models."""

Shapes = list[tuple[int, ...]]


def gpt2(width: int, depth: int, vocabulary: int = 50257) -> Shapes:
    block: Shapes = [(width,)] * 4
    for rows, columns in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [(rows * width, columns * width), (columns * width,)]
    return [(vocabulary, width), (1024, width), *block * depth, (width,), (width,)]


def resnet50() -> Shapes:
    def conv(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = conv(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += conv(inputs, 4 * width, 1)
        for _ in range(blocks):
            shapes += conv(inputs, width, 1) + conv(width, width, 3) + conv(width, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


MODELS: dict[str, Shapes] = {
    "gpt-1m": gpt2(128, 4, vocabulary=512),
    "lora": [(8, 1024), (1024, 8)] * 600,
    "resnet50": resnet50(),
    "distilgpt2": gpt2(768, 6),
    "gpt2": gpt2(768, 12),
    "gpt-300m": gpt2(1024, 20),
}
