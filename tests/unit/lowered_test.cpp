// Every operator has a meaning on `ref`, so a graph can be checked after a target's rewrites.

#include <cmath>

#include "ir/text_form.h"
#include "model/onnx_reader.h"
#include "padding/zeros.h"
#include "support/algorithm.h"
#include "targets/cpu/lower.h"
#include "targets/cuda/codegen/pipeline.h"
#include "targets/ref/interpreter.h"
#include "tools/test_cases.h"
#include "unit/fixtures.h"

namespace kiln {
namespace {

/// All the elements of all the outputs.
std::vector<double> run_on_ref(const Graph& graph, const Extents& sizes,
                               const std::vector<Tensor>& inputs) {
  const auto outputs = mapped(graph.outputs, [&](Value output) {
    return Tensor(output->dtype(), evaluate(output->shape(), sizes));
  });
  const auto backend = ref::make_backend();
  backend->open({})->run(backend->compile(graph), sizes, inputs, outputs);
  std::vector<double> elements;
  for (const Tensor& output : outputs) elements = joined(elements, output.values<double>());
  return elements;
}

/// The same for the first data set of a case.
std::vector<double> run_on_ref(const Graph& graph, const std::string& name) {
  const Path folder = folder_of_case(name);
  const NamedData data =
      read_inputs(onnx::read_model(folder / "model.onnx"), folder / "test_data_set_0");
  return run_on_ref(graph, sizes_of_case(name), mapped(graph.inputs, [&](Value input) {
                      return std::get<Tensor>(data.at(input->as<op::Input>()->name));
                    }));
}

double relative_distance(const std::vector<double>& got, const std::vector<double>& want) {
  double error = 0, size = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    error += (got.at(i) - want[i]) * (got.at(i) - want[i]);
    size += want[i] * want[i];
  }
  return std::sqrt(error / size);
}

TEST(Graphs, AGroupNormIsItsStatisticsAndPointwiseWork) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float32[2, s0, 4, 8]
      %y = norm %x axes=[1, 3] epsilon=1e-5 centered=true : float32[2, s0, 4, 8]
      return %y)");
  const cuda::Gpu gpu({}, {});
  std::vector<std::string> unfused;
  const Graph lowered = run_pipeline(cuda::gpu_pipeline(gpu, unfused), graph, {});
  ASSERT_TRUE(std::ranges::any_of(lowered.nodes(), &Node::is<op::Statistics>));
  const Tensor x = Tensor::of(DType::F32, {2, 5, 4, 8},
                              mapped(sequence(0, 320), [](int i) { return 3 + std::sin(i * i); }));
  EXPECT_LT(relative_distance(run_on_ref(lowered, {5}, {x}), run_on_ref(graph, {5}, {x})), 1e-5);
}

TEST(Graphs, PackedTokensMeanWhatPaddedOnesDid) {
  const std::string name = "bert_dynamo";
  const Graph zeroed = padding::zero_padded_outputs(import_case(name), {0, 1}).value();
  const cuda::Gpu gpu({}, {});
  std::vector<std::string> unfused;
  const Graph lowered = run_pipeline(cuda::gpu_pipeline(gpu, unfused), pack_case(name), {});
  EXPECT_LT(relative_distance(run_on_ref(lowered, name), run_on_ref(zeroed, name)), 1e-5);
}

struct LoweredCase {
  std::string name;
  std::vector<std::string_view> operators;  ///< Some that only the targets make.
  double tolerance = 1e-5;
};

class Lowered : public testing::TestWithParam<LoweredCase> {};

TEST_P(Lowered, MeansWhatTheGraphDid) {
  const auto& [name, operators, tolerance] = GetParam();
  const PassSet passes;
  const cuda::Gpu gpu({.has_cudnn = true}, {});
  const Graph graph = optimise(import_case(name), passes);
  const std::vector<double> want = run_on_ref(graph, name);
  std::vector<std::string> unfused;
  std::vector<std::string_view> seen;
  for (const Pipeline& pipeline :
       {cuda::gpu_pipeline(gpu, unfused), cpu::cpu_pipeline(passes, false, unfused)}) {
    const Graph lowered = run_pipeline(pipeline, graph, passes);
    EXPECT_LT(relative_distance(run_on_ref(lowered, name), want), tolerance);
    for (const Value node : lowered.nodes()) find_or_append(seen, node->name());
  }
  EXPECT_THAT(seen, testing::IsSupersetOf(operators));
}

// A quantised value that lies halfway may round either way, and the error then spreads.
constexpr double kQuantisedTolerance = 1e-2;

INSTANTIATE_TEST_SUITE_P(Graphs, Lowered,
                         testing::ValuesIn(std::vector<LoweredCase>{
                             {"bert_dynamo", {"block_mask"}},
                             {"resnet_legacy", {"laid_out", "winograd_conv"}},
                             {"densenet_legacy", {"fill"}},
                             {"unet_legacy", {"laid_out"}},
                             {"../quantised/bert_qdq", {"quantised_matmul"}, kQuantisedTolerance},
                             {"../quantised/resnet_qdq", {"quantised_conv"}, kQuantisedTolerance},
                             {"../contrib/matmul_nbits_4bit_zero_points_bias", {"unpack"}}}));

}  // namespace
}  // namespace kiln
