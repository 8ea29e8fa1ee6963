"""Sorts operators into families, such as convolutions, conversions and elementwise operators."""

import re
from functools import cache

import onnx


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FAMILIES = {
    "Conv": "FusedConv NhwcConv NhwcFusedConv QLinearConv ConvInteger Convolution "
    "GroupConvolution DeformConv",
    "ConvTranspose": "Deconvolution QLinearConvTranspose",
    "MatMul": "Gemm FusedGemm FusedMatMul QGemm QLinearMatMul MatMulInteger MatMulIntegerToFloat "
    "DynamicQuantizeMatMul MatMulNBits GemmFastGelu FullyConnected FC FusedMatMulActivation "
    "MatMulBnb4 MatMulInteger16 GemmFloat8 TransposeMatMul",
    "Attention": "QAttention MultiHeadAttention GroupQueryAttention ScaledDotProductAttention",
    "LSTM": "DynamicQuantizeLSTM",
    "Gelu": "BiasGelu FastGelu",
    "LayerNormalization": "SkipLayerNormalization MVN",
    "BatchNormalization": "SpatialBN",
    "Resize": "Upsample",
}
_FAMILY = {op: family for family, ops in _FAMILIES.items() for op in ops.split()}

# The families whose multiply-adds are counted.
HEAVY = _words("Conv ConvTranspose MatMul Attention Einsum LSTM GRU RNN")
QUANTIZING = _words("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
COPIES = _words("MemcpyFromHost MemcpyToHost")
REORDERS = _words("ReorderInput ReorderOutput Reorder")
TYPE_CHANGES = QUANTIZING | {"Cast", "Convert"}
# These return their input's memory under another shape, or read only its shape.
VIEWS = _words("Reshape Flatten Squeeze Unsqueeze Identity Dropout Shape Size")
# These copy or fill elements, and compute nothing.
MOVES = _words(
    "Transpose Concat Split Slice Gather GatherND GatherElements ScatterND ScatterElements Pad "
    "Expand Tile ConstantOfShape Range DepthToSpace SpaceToDepth Trilu OneHot"
)
# These evaluate a function such as exp for each element, which takes many instructions.
TRANSCENDENTAL = _words(
    "Sigmoid Tanh Exp Log Erf Sin Cos Elu Selu Celu Softplus Mish Gelu FastGelu BiasGelu QuickGelu "
    "Swish Softmax LogSoftmax"
)
# What the runtime, or its quantizer, adds between the user's layers.
CONVERSIONS = COPIES | REORDERS | TYPE_CHANGES | _words("Transpose Reshape Squeeze Unsqueeze")
ACTIVATIONS = _words(
    "Relu Clip LeakyRelu PRelu Sigmoid HardSigmoid HardSwish Tanh Elu Selu Celu Softplus Softsign "
    "Mish Gelu FastGelu QuickGelu Swish ThresholdedRelu"
)
ELEMENTWISE = ACTIVATIONS | _words(
    "Add Sub Mul Div Pow Mod Neg Abs Sign Sqrt Reciprocal Exp Log Erf Sin Cos Tan Asin Acos Atan "
    "Sinh Cosh Asinh Acosh Atanh Floor Ceil Round Min Max Sum Mean Equal Less Greater LessOrEqual "
    "GreaterOrEqual And Or Xor Not Where IsNaN IsInf Shrink BitShift BitwiseAnd BitwiseOr "
    "BitwiseXor BitwiseNot BiasGelu"
)
# The operators outside the ONNX standard that are known to hold no convolution or MatMul.
_NOT_HEAVY = (ELEMENTWISE | CONVERSIONS) | _words(
    "EmbedLayerNormalization QEmbedLayerNormalization SimplifiedLayerNormalization "
    "SkipSimplifiedLayerNormalization GroupNorm SkipGroupNorm BiasSoftmax BiasDropout BiasAdd "
    "BiasSplitGelu GatherBlockQuantized Tokenizer MurmurHash3 ExpandDims ArrayFeatureExtractor "
    "Binarizer CastMap CategoryMapper DictVectorizer FeatureVectorizer Imputer LabelEncoder "
    "Normalizer OneHotEncoder Scaler TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor "
    "ZipMap"
)
REDUCTIONS = frozenset(
    f"Reduce{kind}" for kind in "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split()
)
# From this opset, a softmax is along one axis and no longer over all that follow it.
SOFTMAX_OPSET = 13
# From this opset, GatherND takes a batch.
BATCHED_GATHER_OPSET = 12


@cache
def family(op: str) -> str:
    """Return the one name that an operator shares with its fused, quantized and NHWC variants."""
    plain = re.sub("^(QLinear|Nhwc)", "", op)
    return _FAMILY.get(op) or _FAMILY.get(plain, plain)


def is_heavy(op: str) -> bool:
    """Return whether an operator is a convolution or a MatMul, or is built from those."""
    return family(op) in HEAVY


def may_be_heavy(op: str) -> bool:
    """Return whether an operator is heavy, or is unknown and so could be."""
    return is_heavy(op) or not (family(op) in _NOT_HEAVY or onnx.defs.has(family(op)))


def is_integer(op: str) -> bool:
    """Return whether an operator's arithmetic is on 8-bit integers."""
    dynamic = op.startswith("DynamicQuantize") and op not in QUANTIZING
    return dynamic or bool(re.match(r"QLinear|QGemm|QAttention|(Conv|MatMul)Integer", op))
