"""Writes the node tests of the onnx package, which ships them as code, as cases for the driver."""

import fcntl
import json
import shutil
import warnings
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper

# What onnx's own runner allows an output in bfloat16: two units in the last place.
BFLOAT16_RTOL = 2**-6


def message_of(datum, declared):
    if isinstance(datum, TensorProto):
        return datum
    convert = {
        "map_type": numpy_helper.from_dict,
        "optional_type": numpy_helper.from_optional,
        "sequence_type": numpy_helper.from_list,
        "tensor_type": numpy_helper.from_array,
    }[declared.type.WhichOneof("value")]
    return convert(datum, declared.name)


def write_case(case, folder):
    graph = case.model.graph
    folder.mkdir(parents=True)
    onnx.save(case.model, folder / "model.onnx")
    is_coarse = any(x.type.tensor_type.elem_type == TensorProto.BFLOAT16 for x in graph.output)
    rtol = max(case.rtol, BFLOAT16_RTOL) if is_coarse else case.rtol
    (folder / "data.json").write_text(json.dumps({"rtol": rtol, "atol": case.atol}))
    for number, (inputs, outputs) in enumerate(case.data_sets):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir()
        for kind, data, infos in ("input", inputs, graph.input), ("output", outputs, graph.output):
            for k, (datum, info) in enumerate(zip(data, infos, strict=False)):
                (data_set / f"{kind}_{k}.pb").write_bytes(
                    message_of(datum, info).SerializeToString()
                )


def node_cases_in(cache):
    """A folder with `node` and `simple`. It is written once for each release of onnx."""
    from onnx.backend.test.loader import DATA_DIR, load_model_tests

    folder = Path(cache) / f"onnx-{onnx.__version__}-cases"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder / "node", ignore_errors=True)
            shutil.copytree(Path(DATA_DIR) / "simple", folder / "simple", dirs_exist_ok=True)
            with warnings.catch_warnings(action="ignore"):
                for case in load_model_tests(kind="node"):
                    write_case(case, folder / "node" / case.name)
            (folder / "complete").touch()
    return folder
