"""One record for each operator, by family, and the interpreter that runs them.

An operator exists once its file is imported here. A short name, such as `ops.conv`, is optional.
"""

from relayq.ops import (
    blocks,
    control,
    detection,
    dynamic,
    fallback,
    fusion,
    indexing,
    int4,
    qnn,
    recurrent,
    simulation,
    special,
)
from relayq.ops.convolution import conv, conv_transpose
from relayq.ops.elementwise import (
    absolute,
    add,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    cast,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    floor,
    gelu,
    leaky_relu,
    left_shift,
    less,
    less_equal,
    log,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    relu,
    right_shift,
    rint,
    saturate,
    sigmoid,
    sin,
    sqrt,
    subtract,
    tanh,
    where,
)
from relayq.ops.interpreter import evaluate, interpret
from relayq.ops.linear import attention, dense, matmul
from relayq.ops.movement import (
    broadcast_to,
    concatenate,
    iota,
    pad,
    reshape,
    sizes,
    strided_slice,
    take,
    transpose,
)
from relayq.ops.pooling import avg_pool, max_pool
from relayq.ops.reductions import (
    batch_norm,
    layer_norm,
    log_softmax,
    mean,
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
    rms_norm,
    softmax,
)
from relayq.ops.rotation import hadamard
