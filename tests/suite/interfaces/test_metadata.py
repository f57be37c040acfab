"""What a model says about itself, through Python and through C, which goes through C++."""

import shlex

import graphkiln
import onnx
from harness import ODD, execute, model

MAIN = r"""
#include <graphkiln/graphkiln.h>
#include <stdio.h>

int main(void) {
  graphkiln_program* program = NULL;
  if (graphkiln_compile("model.onnx", NULL, &program)) return 1;
  for (size_t i = 0; i < graphkiln_property_count(program); ++i) {
    const char* name = graphkiln_property_name(program, i);
    printf("%s=%s;", name, graphkiln_property(program, name));
  }
  return graphkiln_property(program, "absent") || graphkiln_property_name(program, 2);
}
"""


def described(**properties):
    proto = model("(float[n] x) => (y) { y = Relu (x) }")
    proto.producer_name, proto.producer_version, proto.model_version = "maker", "1.2", 7
    proto.domain, proto.doc_string, proto.graph.doc_string = "org.example", "A model", "A graph"
    onnx.helper.set_model_props(proto, properties)
    return proto


def test_a_program_and_its_saved_file_give_the_metadata(tmp_path):
    properties = {"names": "{0: 'person'}", ODD: ODD, "empty": ""}
    expected = graphkiln.Metadata(
        "maker", "1.2", "org.example", 7, "A model", "graph", "A graph", properties
    )
    program = graphkiln.compile(described(**properties), target="cpu")
    assert program.metadata == expected
    program.save(tmp_path / "saved.kiln")
    assert graphkiln.load(tmp_path / "saved.kiln").metadata == expected


def test_c_lists_the_properties(prefix, tmp_path):
    (package,) = prefix.rglob("graphkiln.pc")
    flags = shlex.split(execute("pkg-config", "--cflags", "--libs", package))
    onnx.save(described(stride="32", rate="16000"), tmp_path / "model.onnx")
    (tmp_path / "main.c").write_text(MAIN)
    execute("cc", "main.c", *flags, f"-Wl,-rpath,{package.parents[1]}", cwd=tmp_path)
    assert execute(tmp_path / "a.out", cwd=tmp_path) == "rate=16000;stride=32;"
