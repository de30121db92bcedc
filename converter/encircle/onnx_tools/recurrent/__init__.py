"""RNN, GRU and LSTM, written once for both the lowering and the legalizer."""
