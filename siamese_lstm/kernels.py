"""Names by which stored configs and programs know `MaskedBiLSTM`. All three have the same weights and results."""

from siamese_lstm.fix import MaskedBiLSTM


class RaggedBiLSTM(MaskedBiLSTM):
    pass


class WordwiseBiLSTM(RaggedBiLSTM):
    pass
