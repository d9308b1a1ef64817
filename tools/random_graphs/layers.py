"""Steps that add a layer of an image, speech or quantised model."""

import numpy as np

from tools.random_graphs.draft import ANY, FLOAT, is_static, need


def _image(d, ranks=(3, 4, 4)):
    """With a static number of channels, and perhaps lying channels-last."""
    if d.chance(0.6):
        x = d.pick(FLOAT, ranks)
        if is_static(x.sizes[1]) and 0 < x.sizes[1][0] < 40:
            return x
    lengths = [d.size(most=24) for _ in range(d.choose(*ranks) - 2)]
    batch, channels = d.size(most=2), d.size(most=33, dynamic=0)
    if d.chance(0.6):
        return d.operand([batch, channels, *lengths], constant=0)
    stored = d.operand([batch, *lengths, channels], constant=0)
    return d.add("Transpose", stored, perm=[0, len(lengths) + 1, *range(1, len(lengths) + 1)])


def _window(d, rank, *, dilates=True):
    kernel = [d.choose(1, 2, 3, 3, 3, 5)] * rank
    kernel[0] = d.choose(kernel[0], kernel[0], 1, 4)
    window = {"kernel_shape": kernel, "strides": [d.choose(1, 1, 1, 2, 3) for _ in kernel]}
    if d.chance(0.15):
        return window | {"auto_pad": d.choose("SAME_UPPER", "SAME_LOWER", "VALID")}
    if dilates and d.chance(0.3):
        window["dilations"] = [d.choose(1, 2) for _ in kernel]
    return window | {"pads": [d.choose(k // 2, k // 2, 0, k - 1) for k in kernel * 2]}


def convolution(d):
    x = _image(d)
    # Winograd's method and the zeros of padding spread an infinity to other places than ORT does.
    need(x.always(np.isfinite))
    window, channels = _window(d, x.rank - 2), int(x.sizes[1][0])
    group = d.choose(1, 1, 1, channels, 2 - channels % 2)
    each = d.choose(1, 1, 2) if group == channels > 1 else d.width(1, 3, 8, 16, 19)
    transposes = d.chance(0.25)
    sizes = [channels, each] if transposes else [each * group, channels // group]
    weight = d.operand([*sizes, *window["kernel_shape"]], constant=1)
    bias = [d.operand([each * group], constant=1)] * d.chance(0.6)
    op_type = "ConvTranspose" if transposes else "Conv"
    result = d.add(op_type, x, weight, *bias, group=group, rounds=True, **window)
    return d.add("Relu", d.add("Add", result, d.partner(result))) if d.chance(0.4) else result


def pool(d):
    x, op_type = _image(d), d.choose("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
    need("Max" not in op_type or x.always(np.isfinite))
    attributes = {}
    if not op_type.startswith("Global"):
        attributes = _window(d, x.rank - 2, dilates=op_type == "MaxPool" or d.opset >= 19)
        attributes["ceil_mode"] = int("pads" in attributes and d.chance(0.3))
    if op_type == "AveragePool":
        attributes["count_include_pad"] = d.choose(0, 1)
    return d.add(op_type, x, rounds="Average" in op_type, **attributes)


def pad(d):
    x, mode = d.pick(ANY, range(1, 5)), d.choose("constant", "constant", "reflect", "edge", "wrap")
    amounts = [0, 0, 0, 1, 2, 3, *([-1] if mode == "constant" else [])]
    pads = d.operand(
        [2 * x.rank],
        np.int64,
        constant=0.8,
        contents=lambda shape, feed: [d.choose(*amounts) for _ in range(shape[0])],
    )
    return d.add("Pad", x, pads, *[d.operand([], x.dtype)] * d.chance(0.4), mode=mode)


def resize(d):
    x, mode = _image(d, [4]), d.choose("nearest", "linear")
    need(mode == "nearest" or x.always(np.isfinite))
    scales = d.constant([1, 1, *(d.choose(2, 2, 1, 0.5, 1.5, 3) for _ in "hw")], np.float32)
    place = d.choose("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    attributes = {"coordinate_transformation_mode": place, "mode": mode}
    attributes["nearest_mode"] = d.choose("floor", "round_prefer_floor", "ceil")
    return d.add("Resize", x, None, scales, rounds=mode == "linear", **attributes)


def channel_norm(d):
    x = _image(d)
    scale, shift, mean = (d.operand(x.sizes[1:2], constant=0.9) for _ in range(3))
    if d.chance(0.5):
        return d.add("InstanceNormalization", x, scale, shift, epsilon=0.01, rounds=True)
    variance = d.constant(0.5 + d.numbers.random(x.sizes[1][0]), np.float32)
    need(x.always(np.isfinite))
    return d.add("BatchNormalization", x, scale, shift, mean, variance, rounds=True)


def quantised(d):
    x = d.pick(FLOAT, range(2, 4), exact=True)
    need(x.always(lambda a: abs(a) < 1e4))
    scale, zero = d.constant(0.037, np.float32), d.constant(d.choose(0, 3, 128), np.uint8)
    if d.chance(0.5):
        small = d.add("QuantizeLinear", x, scale, zero)
    else:
        small, scale, zero = d.add("DynamicQuantizeLinear", x, outputs=3)
    if d.chance(0.3) or not is_static(x.sizes[-1]):
        return d.add("DequantizeLinear", small, scale, zero)
    weight = d.operand([x.sizes[-1], d.size(most=49, dynamic=0)], np.int8, constant=0.9)
    product = d.add("MatMulInteger", small, weight, zero, d.constant(d.choose(0, 2), np.int8))
    return d.add("Mul", d.add("Cast", product, to=1), scale)


def recurrent(d):
    op_type, gates = d.choose(("LSTM", 4), ("GRU", 3))
    direction = d.choose("forward", "reverse", "bidirectional")
    ways, hidden, width = 1 + (direction == "bidirectional"), d.width(1, 5, 16), d.width(1, 4, 9)
    # With no steps or an empty batch, ORT ends the process or leaves outputs unwritten.
    steps, batch = (np.maximum(d.size(most=most), 1) for most in (5, 4))
    x = d.operand([steps, batch, width], constant=0)
    need(x.always(np.isfinite))
    shapes = [gates * hidden, width], [gates * hidden, hidden], [2 * gates * hidden]
    scale = min(0.3, 1.2 / max(hidden, width) ** 0.5)
    weights = [
        d.constant(scale * d.numbers.standard_normal([ways, *s]), np.float32) for s in shapes
    ]
    if d.chance(0.4):
        weights.append(
            d.operand(
                [batch],
                np.int32,
                constant=0,
                contents=lambda shape, feed: d.numbers.integers(1, steps[feed] + 1, shape),
            )
        )
    attributes = {"hidden_size": hidden, "direction": direction}
    attributes |= {"linear_before_reset": d.choose(0, 1)} if op_type == "GRU" else {}
    results = d.add(op_type, x, *weights, outputs=gates - 1, rounds=True, **attributes)
    d.open += results[1:]
    return results[0]


STEPS = {convolution: 7, pool: 4, pad: 2, resize: 2, channel_norm: 1, quantised: 3, recurrent: 2}
