"""Prints src/import/attribute_names.def: attribute_names.py build/bin/graphkiln"""

import subprocess
import sys
import textwrap
from collections import defaultdict

from onnx import defs
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

HEADING = """\
// The attributes that any version of each supported operator has, by the schemas of ONNX and ONNX
// Runtime. scripts/attribute_names.py writes this file."""
# Their schemas leave out attributes that files have.
OPEN_ENDED = {"ATen", "EfficientNMS_TRT", "org.pytorch.aten.ATen"}


def main(driver: str) -> None:
    names: dict[str, set[str]] = defaultdict(set)
    for schema in [*defs.get_all_schemas_with_history(), *get_all_operator_schema()]:
        names[f"{schema.domain}.{schema.name}".lstrip(".")].update(schema.attributes)
    supported = subprocess.check_output([driver, "onnx", "--list"], text=True).split()
    print(HEADING)
    for operator in sorted(names.keys() & set(supported) - OPEN_ENDED):
        text = " ".join(sorted(names[operator]))
        if len(operator) + len(text) <= 90:
            print(f'{{"{operator}", "{text}"}},')
        else:
            lines = ' "\n "'.join(textwrap.wrap(text, 90))
            print(f'{{"{operator}",\n "{lines}"}},')


if __name__ == "__main__":
    main(sys.argv[1])
