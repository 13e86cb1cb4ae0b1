"""Models of one block, for tests that trace or quantize them. Those steps take up to a second for each block."""

import dataclasses


def shallow_model(case):
    config = case.model().config
    depths = {name: 1 for name in ("num_hidden_layers", "num_decoder_layers") if hasattr(config, name)}
    return dataclasses.replace(case, fields=case.fields | depths).model()
