// Each file in tests/passes is named after a pass, and holds a graph and what that must become:
//
//   # through PIPELINE
//   the graph
//   # becomes
//   the result

#include "ir/text_form.h"
#include "padding/remove_padding.h"
#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cpu/lower.h"
#include "targets/cuda/codegen/pipeline.h"
#include "unit/fixtures.h"

namespace kiln {
namespace {

cuda::DeviceInfo h100() { return {.has_cudnn = true}; }

std::vector<std::string> pass_files() {
  std::vector<std::string> names;
  for (const auto& file : std::filesystem::directory_iterator(PASSES_FOLDER))
    names.push_back(file.path().stem());
  std::ranges::sort(names);
  return names;
}

/// A kernel is shown with the numbers that it is passed, such as its direction and its sizes.
std::string describe_call(const cuda::Call& call) {
  const auto* kernel = std::get_if<cuda::KernelCall>(&call);
  if (!kernel) return std::holds_alternative<cuda::GemmCall>(call) ? "cuBLASLt" : "cuDNN";
  std::vector<Dim> numbers;
  for (const cuda::Argument& argument : kernel->arguments) {
    if (const auto* number = std::get_if<Dim>(&argument)) numbers.push_back(*number);
  }
  return fmt::format("{}({})", kernel->entry, join(numbers));
}

/// What an H100 runs where every open size is 64.
std::string plan_as_text(const Graph& graph, const PassSet& passes) {
  const cuda::LaunchPlan plan = cuda::lower(graph, h100(), {passes}).plan;
  const Extents sizes(2, 64);
  const cuda::LaunchBinding binding = cuda::bind_launches(plan, sizes);
  std::string text;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    std::vector<cuda::Call> calls = binding.variants[i]->calls;
    std::erase_if(calls, [&](const cuda::Call& x) { return cuda::launches_of(x, sizes) == 0; });
    text += fmt::format("step {}: {}", i, join(mapped(calls, describe_call)));
    text += binding.waits.empty() ? "\n" : fmt::format(" after {}\n", bracketed(binding.waits[i]));
  }
  return text + fmt::format("arena: {} bytes\n", binding.arena_bytes);
}

/// `omitted` names a switch or a stage, or is empty.
std::string through(std::string_view pipeline, const Graph& graph, std::string_view omitted) {
  PassSet passes;
  if (contains(pass_names(), omitted)) passes.disable(omitted);
  if (pipeline == "plan") return plan_as_text(graph, passes);
  if (pipeline == "padding") {
    const auto packed = padding::remove_padding(graph, passes, false).graph;
    return to_text(packed ? *packed : graph);
  }
  const cuda::Gpu gpu(h100(), {.passes = passes,
                               .checks_overflow = pipeline == "checked",
                               .batch_invariant = pipeline == "invariant"});
  const auto narrow = pipeline == "narrowing" ? std::optional(DType::F16) : std::nullopt;
  const NodeNames wide_nodes;
  std::vector<std::string> unfused;
  Pipeline stages = pipeline == "shared" || narrow ? shared_pipeline(passes, narrow, wide_nodes)
                    : pipeline == "cpu"            ? cpu::cpu_pipeline(passes, false, unfused)
                                                   : cuda::gpu_pipeline(gpu, unfused);
  std::erase_if(stages, [&](const Stage& stage) { return stage.name == omitted; });
  return to_text(run_pipeline(stages, graph, passes));
}

class PassFile : public testing::TestWithParam<std::string> {};

TEST_P(PassFile, GivesItsTextOnlyWithThatPass) {
  constexpr std::string_view kHeading = "# through ", kDivider = "# becomes\n";
  const std::string text(read_file(Path(PASSES_FOLDER) / (GetParam() + ".ir")).view);
  const size_t start = text.find('\n');
  const size_t end = text.find(kDivider);
  const std::string pipeline = text.substr(kHeading.size(), start - kHeading.size());
  const Graph graph = parse_graph(text.substr(start, end - start));
  const std::string result = through(pipeline, graph, "");
  EXPECT_EQ(result, text.substr(end + kDivider.size()));
  EXPECT_NE(result, through(pipeline, graph, GetParam()));
}

INSTANTIATE_TEST_SUITE_P(Passes, PassFile, testing::ValuesIn(pass_files()),
                         [](const auto& file) { return file.param; });

TEST(Passes, EachHasAFile) {
  const PassSet passes;
  const cuda::Gpu gpu(h100(), {.checks_overflow = true});
  std::vector<std::string> unfused;
  std::vector<std::string_view> names = pass_names();
  for (const Pipeline& pipeline :
       {shared_pipeline(passes, {}, {}), cpu::cpu_pipeline(passes, true, unfused),
        cuda::gpu_pipeline(gpu, unfused)})
    names = joined(names, mapped(pipeline, std::mem_fn(&Stage::name)));
  // The first two change only how a plan is launched, and the others are made of smaller passes.
  const std::vector<std::string> known =
      joined(pass_files(),
             {"cuda_graphs", "overlap_launches", "simplify", "recognise", "fold_into_products"});
  for (const std::string_view name : names) EXPECT_THAT(known, testing::Contains(name));
}

}  // namespace
}  // namespace kiln
