"""Holds the constants of the quantizer that were chosen by trying models, rather than derived.

They trade accuracy against size and time. The limits of kernels are facts, and stay beside the code that respects them.
"""

# Weights

MIN_TABLE_SIZE = 16384
"""A smaller GATHER table stays float, since it usually holds coordinates rather than an embedding."""
INT4_CLIPPING_RATIOS = (1, 0.94, 0.88)
"""Each block of int4 weights tries these fractions of its full scale, and takes the one with the least error."""
GPTQ_DAMPING = 0.01
"""GPTQ adds this fraction of the mean variance to that of each input, for directions that the samples lack."""
GPTQ_INT8_MAX_INPUTS, GPTQ_INT4_MAX_INPUTS = 3072, 8192
"""GPTQ skips a layer with more inputs to each sum, since its covariance grows with their square."""
GPTQ_INT8_MIN_WINDOWS, GPTQ_INT8_WINDOWS_PER_INPUT = 2048, 4
"""The covariance of an int8 layer comes from at least this many windows in all, and this many for each input."""
GPTQ_INT4_ROWS_PER_SAMPLE = 4096
"""The covariance of an int4 layer comes from at most this many rows of each sample."""
GPTQ_INT4_SHRINKAGE = 0.1
"""Each input of an int4 layer gets this fraction more variance, times the ratio of inputs to observed rows."""
BIAS_CORRECTION_MIN_WINDOWS = 16
"""A bias is not corrected by the mean of fewer windows, which would fit only the samples."""

# Small weights

MIN_WORDS_PER_INPUT = 8
"""A last layer with this many results for each input scores a vocabulary, even if no table of that length is near."""
MAX_ROW_NORM_RATIO = 3
"""In the moments of a layer's input, no row counts as longer than this many times the median row."""
SMOOTHING_PRIOR = 0.1
"""Each channel's mean square is raised by this fraction of the median one, before its factor is chosen."""
MAX_SMOOTHING_FACTOR = 32
"""No channel is smoothed by more than this factor against the median one."""
MIN_SMOOTHING_GAIN = 0.5
"""An input is smoothed if that lowers its layers' noise by this many dB, since it takes one more operator."""
OWN_TEXT_TOKENS = {16: 0, 8: 256, 4: 1024}
"""For weights of so many bits, a decoder writes so many tokens to fit them to. Only GPTQ needs many."""
OWN_TEXT_HELD_OUT = 128
"""A decoder writes this many tokens more, on which its rounded weights are checked."""
OWN_TEXT_LENGTH, OWN_TEXT_PIECE_LENGTH = 64, 4
"""Each text has this length unless the model fixes another, and its pieces of this length are written side by side."""

# Samples

SQNR_SAMPLES, SQNR_SAMPLES_WITH_STATE = 8, 64
"""The SQNR is measured on this many samples. A model with a state gets more, since its noise adds up over time."""
SQNR_SAMPLES_OF_DETECTOR = 32
"""A detector is measured on this many samples, since a few may show no object, and its scores are then only noise."""
HELD_OUT_DIVISOR, MAX_HELD_OUT = 4, 16
"""The mode `mixed` holds out one in so many samples to judge its result, up to this count."""

# Ranges

INT16_HEADROOM = 2
"""An int16 range is widened by this factor, for values that the samples did not have."""
RSQRT_HEADROOM = 1.25
"""The range of an RSQRT's result is widened by this factor, since saturation there shrinks a whole normalized row."""

# Operators that stay in float

MIN_PART_LEVELS = 32
"""Parts of an output share no scale if that would leave one of them fewer quantized values than this."""
MIN_PART_ROWS = 8
"""A layer's channels are taken for parts only after this many rows, since fewer can be small by chance."""
MAX_PART_FACTORS = 16
"""A constant factor with more distinct magnitudes is a learned scale, and says nothing of an output's parts."""
MIN_KINDS_IN_FORMULA = 4
"""A node that lowers to this many kinds of elementwise operator spells out a function, and stays in float."""
MAX_DECOMPOSITION_TERMS = 4
"""An operator stays in float rather than become more elementwise operators than this, each with its own rounding."""
MAX_INPUT_RESOLUTION_LOSS = 4
"""An input is normalized in float if quantizing it first would make its scale coarser by more than this factor."""
MAX_FIXED_SCALE_LOSS = 2
"""An operator stays in float if its kernel dictates a scale that is more than this many times the source's."""
MAX_INT16_SOFTMAX_CLASSES = 1024
"""A longer SOFTMAX stays int8, since the small errors of the int16 kernel's table add up in its sum."""

# Warnings

MIN_CONCAT_LEVELS = 8
"""The summary warns of a Concat that leaves one of its inputs fewer quantized values than this."""

# The schedule of trials

GOOD_SQNR = 24.0
"""Tuning ends once a model has this many dB, since its trials take several times as long as calibration."""
MIN_GAIN_OF_FREE_CHANGE, MIN_GAIN_OF_ADDED_OPERATORS = -0.5, 0.5
"""A trial is kept if it gains this many dB. A change that costs nothing may lose a little, as samples are few."""
NEGLIGIBLE_NOISE = 10.0
"""GPTQ is skipped if the weights' noise is this many dB below the total, where it costs less than 0.5 dB."""

# Rewrites

EQUALIZATION_STRENGTH = 0.8
"""A channel's factor is the inverse of its relative range to this power. Below 1, narrow channels keep headroom."""
EQUALIZATION_MAX_FACTOR = 32
"""No channel is stretched by more than this for the sake of its range."""
EQUALIZATION_PRIOR_ROWS = 4
"""This over the number of observed rows is added to each relative range, since few rows can be narrow by chance."""
EQUALIZATION_SWEEPS = 4
"""The factors are balanced this many times between layers that have one scale for all their weights."""
UNEVEN_CHANNELS = 0.5
"""Hard-swish is split in two if its median channel has less than this fraction of the widest channel's range."""
MAX_SCALE_GROWTH = 1.6
"""An activation's result takes its operand's scale if that is less than this many times its own."""
MIN_OUTLIER_GAIN, MIN_OUTLIER_ROWS = 4, 256
"""A GELU's widest channels get their own branch if that divides its noise by so much, on at least so many rows."""
WIDE_VARIANCE_RATIO = 8
"""A norm's variance is computed at two scales if its largest value is more than this many times its least."""
ROTATION_WIDTHS = range(16, 4097)
"""Residual streams of these widths are rotated. Narrower ones gain nothing, and wider ones need too large a matrix."""
CENTERING_ROWS_PER_SAMPLE = 256
"""The means of keys and values come from at most this many rows of each sample."""

# Mixed precision

DEFAULT_SQNR_TARGET = 20
"""The mode `mixed` aims at this many dB without --min-decibels."""
SQNR_RESERVE = 2.0
"""The search aims this many dB above the target, since held-out samples resemble the rest more than new data does."""
SQNR_STANDARD_ERRORS = 1.0
"""The search adds this many standard errors to the noise, since a trial is easily lucky if few samples hold most."""
SQNR_TOLERANCE = 0.5
"""If the target is out of reach, the search takes the narrowest plan within this many dB of the best."""
MIN_SEARCH_STRIDE = 3.0
"""Each trial of the search widens enough tensors to gain at least this many dB by estimate."""
MAX_BISECTIONS, MAX_OVERSHOOT = 3, 1
"""The search bisects up to this many times, while it exceeds its aim by more than this many dB."""
MIN_WIDENING_COST = 0.001
"""Widening a tensor counts as this fraction of the model's multiply-adds, on top of its own."""
INT8_SAVING_PER_MULTIPLY_ADD, INT8_SAVING_PER_WEIGHT = 0.1, 4
"""int8 saves a layer the time of this many float multiply-adds, on a CPU without dot products, where it gains least."""
CONVERSION_COST = 10
"""Quantizing or dequantizing one element takes the time of this many float multiply-adds."""
MAX_HYBRID_ROWS = 64
"""A hybrid kernel beats the float one on any CPU for up to this many rows, where reading the weights takes longest."""
SEGMENT_BOUNDS = (0, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 1)
"""The tensors are cut at these fractions to measure each segment's noise. Early noise is often amplified most."""
