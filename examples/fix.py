import numpy as np
from onnxscript import ir, rewriter


def channels_last(op, x, grouped, epsilon, shape):
    x = op.Reshape(op.Transpose(x, perm=[0, 2, 3, 1]), grouped)
    centered = x - op.ReduceMean(x, axes=[1, 2, 4])
    variance = op.ReduceMean(centered * centered, axes=[1, 2, 4])
    return op.Reshape(centered / op.Sqrt(variance + epsilon), shape)


def instance_norm(op, x, grouped, epsilon, shape):
    groups, epsilon = int(grouped.const_value.numpy()[3]), epsilon.const_value.numpy().item()
    ones, zeros = (op.Constant(value=ir.tensor(np.full(groups, n, "f"))) for n in (1, 0))
    rows = op.Reshape(x, op.Constant(value_ints=[0, groups, -1]))
    normal = op.InstanceNormalization(rows, ones, zeros, epsilon=epsilon)
    return op.Transpose(op.Reshape(normal, op.Shape(x)), perm=[0, 2, 3, 1])


def group_norm(model):
    return rewriter.rewrite(model, [rewriter.pattern.RewriteRule(channels_last, instance_norm)])
