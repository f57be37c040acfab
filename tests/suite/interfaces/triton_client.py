"""Asks a server of the small BERT through NVIDIA's client. Its argument is the port."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import pytest
import tritonclient.http as triton
from harness import token_inputs
from servers import BERT, session_of


def check_with_triton(port):
    client = triton.InferenceServerClient(f"127.0.0.1:{port}")
    assert client.is_server_live()
    assert client.is_model_ready("bert")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("bert", "1")
    assert metadata["inputs"][0] == {"name": "input_ids", "datatype": "INT64", "shape": [-1, -1]}
    assert client.get_model_config("bert")["input"][0]["data_type"] == "TYPE_INT64"
    arrays = token_inputs(2, 7)
    want = session_of(BERT)([*arrays.values()])[1]
    for binary in (False, True):
        inputs = [
            triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x, binary)
            for name, x in arrays.items()
        ]
        wanted = [triton.InferRequestedOutput("pooler_output", binary)]
        for outputs in (None, wanted):
            result = client.infer("bert", inputs, outputs=outputs)
            np.testing.assert_allclose(result.as_numpy("pooler_output"), want, atol=1e-4)
        assert result.as_numpy("last_hidden_state") is None
    with pytest.raises(triton.InferenceServerException, match="'priority' is not supported"):
        client.infer("bert", inputs, priority=2)


if __name__ == "__main__":
    check_with_triton(sys.argv[1])
