// Every kernel must compile, for every architecture, without what ptxas only mentions in passing.

#include "targets/cuda/libraries/nvrtc.h"

#include "ir/text_form.h"
#include "support/algorithm.h"
#include "support/text.h"
#include "unit/fixtures.h"

namespace graphkiln {
namespace {

using testing::HasSubstr, testing::Not;

void expect_clean(const plan::Modules& modules, int capability) {
  const auto cubins =
      cuda::compile_modules(modules, cuda::DeviceInfo{.capability = capability}.architecture());
  for (size_t i = 0; i < modules.size(); ++i) {
    SCOPED_TRACE(modules[i] + cubins[i].log);
    EXPECT_THAT(cubins[i].image, testing::StartsWith("\177ELF"));
    EXPECT_THAT(cubins[i].log, HasSubstr("bytes spill stores"));
    for (const std::string& line : split(cubins[i].log, '\n')) {
      EXPECT_THAT(line, testing::AnyOf(Not(HasSubstr("spill")),
                                       HasSubstr(" 0 bytes spill stores, 0 bytes spill loads")));
      EXPECT_THAT(line, Not(testing::AnyOf(HasSubstr("instructions are serialized"),
                                           HasSubstr("warning"), HasSubstr("(C75"))));
    }
  }
}

/// Static shared memory needs no check: ptxas refuses more than any card has.
void expect_shared_memory_fits(const plan::Plan& plan, int capability) {
  const std::map<int, int> kibibytes = {{75, 64},  {80, 163},  {86, 99}, {89, 99},
                                        {90, 227}, {100, 227}, {120, 99}};
  for (const plan::Step& step : plan.steps) {
    for (const plan::Variant& variant : step.variants) {
      const auto* kernel = std::get_if<plan::KernelCall>(variant.calls.data());
      EXPECT_LE(kernel ? kernel->shared_bytes : 0, kibibytes.at(capability) << 10) << step.name;
    }
  }
}

class OnMainArchitectures : public testing::TestWithParam<int> {};

TEST_P(OnMainArchitectures, EveryModelCompiles) {
  plan::Modules modules;
  for (const std::string& name : model_cases()) {
    for (const auto narrow : {std::optional<DType>(), std::optional(DType::F16)}) {
      for (const std::string& source : lower_graph(import_case(name), narrow, GetParam()).modules)
        find_or_append(modules, source);
    }
  }
  expect_clean(modules, GetParam());
}

TEST_P(OnMainArchitectures, EveryScheduleCompiles) {
  for (const char* shape : {"s0, 1024", "s0, 8192", "s0, 8388608", "s0, s1", "s0, s1, 384"}) {
    const Graph graph = parse_graph(fmt::format(R"(
        %x = input name="x" : float16[{0}]
        %w = input name="w" : float16[{0}]
        %n = norm %x axes=[1] epsilon=1e-5 centered=true : float16[{0}]
        %y = mul %n, %w : float16[{0}]
        %p = softmax %w axes=[1] : float16[{0}]
        return %y, %p)",
                                                shape));
    expect_clean(lower_graph(graph, {}, GetParam()).modules, GetParam());
  }
}

INSTANTIATE_TEST_SUITE_P(Nvrtc, OnMainArchitectures, testing::Values(80, 90));

TEST(Nvrtc, EveryAttentionTilingCompiles) {
  for (const auto& [type, size, mask_rows] : {std::tuple("float16", 64, "1"),
                                              {"bfloat16", 128, "1"},
                                              {"float16", 128, "s1"},
                                              {"bfloat16", 40, "s1"}}) {
    const Graph graph = parse_graph(fmt::format(R"(
        %x = input name="x" : {0}[s0, 4, s1, {1}]
        %m = input name="m" : float32[s0, 1, {2}, s1]
        %b = broadcast %m : float32[s0, 4, s1, s1]
        %y = attention %x, %x, %x, %b scale=0.125 zero_hidden_rows=true : {0}[s0, s1, 4, {1}]
        return %y)",
                                                type, size, mask_rows));
    const cuda::Blueprint blueprint = lower_graph(graph);
    EXPECT_THAT(step_names(blueprint.plan), testing::ElementsAre("attention_bias"));
    expect_shared_memory_fits(blueprint.plan, 90);
    expect_clean(blueprint.modules, 90);
  }
}

TEST(Nvrtc, OneModelCompilesForOtherArchitectures) {
  for (const int capability : {75, 86, 89, 100, 120}) {
    const cuda::Blueprint blueprint =
        lower_graph(import_case("bert_dynamo"), DType::BF16, capability);
    expect_shared_memory_fits(blueprint.plan, capability);
    expect_clean(blueprint.modules, capability);
  }
}

TEST(Nvrtc, ASecondCompilationComesFromTheCache) {
  const plan::Modules sources = {"extern \"C\" __global__ void nothing() {}"};
  const cuda::Cubin first = cuda::compile_modules(sources, "sm_80")[0],
                    second = cuda::compile_modules(sources, "sm_80")[0];
  EXPECT_TRUE(second.was_cached);
  EXPECT_EQ(first.image, second.image);
  EXPECT_NE(first.image, cuda::compile_modules(sources, "sm_86")[0].image);
}

TEST(Nvrtc, AnErrorShowsTheLog) {
  EXPECT_THAT([] { cuda::compile_modules({"int x = missing;"}, "sm_80"); },
              throws_with<SystemError>("\"missing\" is undefined"));
}

}  // namespace
}  // namespace graphkiln
