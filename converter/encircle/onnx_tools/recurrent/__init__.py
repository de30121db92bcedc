"""RNN, GRU and LSTM, written once for both the lowering and the legalizer."""

MAX_UNROLLED_STEPS = 10_000
