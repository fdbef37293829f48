"""SyncBatchNorm's operators, which torch has for CUDA alone."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _others(values):
    return [0, *range(2, values.dim())]


def _spread(values, *per_channel):
    return [each.view(-1, *[1] * (values.dim() - 2)) for each in per_channel]


def batch_norm_stats(values, eps):
    variance, mean = torch.var_mean(values, _others(values), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    _, means, inverse_stds, running_mean, running_variance, momentum, eps, counts
):
    total = counts.sum()
    shares = counts[:, None] / total
    mean = (means * shares).sum(0)
    variance = ((inverse_stds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_variance.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(values, weight, bias, mean, inverse_std, _):
    weight, bias, mean, inverse_std = _spread(values, weight, bias, mean, inverse_std)
    return (values - mean) * inverse_std * weight + bias


def batch_norm_backward_reduce(grad, values, mean, inverse_std, *_):
    total = grad.sum(_others(values))
    centred = (grad * (values - _spread(values, mean)[0])).sum(_others(values))
    return total, centred, centred * inverse_std, total.clone()


def batch_norm_backward_elemt(grad, values, mean, inverse_std, weight, total, centred, counts):
    count = counts.sum()
    channels = _spread(values, mean, inverse_std, weight, total / count, centred / count)
    mean, inverse_std, weight, total, centred = channels
    return (grad - total - (values - mean) * inverse_std**2 * centred) * inverse_std * weight


def install():
    for name, function in list(globals().items()):
        if name.startswith("batch_norm_"):
            _library.impl(name, function, "CUDA")
