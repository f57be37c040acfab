// Every kernel must compile, for every architecture, without what ptxas only mentions in passing.

#include "targets/cuda/libraries/nvrtc.h"

#include "generate/step.h"
#include "ir/text_form.h"
#include "model/onnx_reader.h"
#include "support/algorithm.h"
#include "support/shared_library.h"
#include "support/text.h"
#include "targets/cuda/codegen/gemm/tilings.h"
#include "tools/self_test.h"
#include "unit/fixtures.h"

namespace kiln {
namespace {

using testing::HasSubstr, testing::Not;

void expect_clean(const cuda::Modules& modules, int capability) {
  const auto cubins =
      cuda::compile_modules(modules, cuda::DeviceInfo{.capability = capability}.architecture());
  for (size_t i = 0; i < modules.size(); ++i) {
    SCOPED_TRACE(modules[i]);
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
void expect_shared_memory_fits(const cuda::LaunchPlan& plan, int capability) {
  const std::map<int, int> kibibytes = {{75, 64},  {80, 163},  {86, 99}, {89, 99},
                                        {90, 227}, {100, 227}, {120, 99}};
  for (const cuda::Variants& variants : plan.variants) {
    for (const cuda::Variant& variant : variants) {
      for (const cuda::Call& call : variant.calls) {
        const auto* kernel = std::get_if<cuda::KernelCall>(&call);
        EXPECT_LE(kernel ? kernel->shared_bytes : 0, kibibytes.at(capability) << 10)
            << variant.name;
      }
    }
  }
}

class OnEachArchitecture : public testing::TestWithParam<int> {};

TEST_P(OnEachArchitecture, EveryModelCompiles) {
  cuda::Modules modules;
  for (const std::string& name : joined(transformer_cases(), {"bigru_legacy", "lstm_legacy"})) {
    for (const auto narrow : {std::optional<DType>(), std::optional(DType::F16)}) {
      for (const std::string& source : lower_graph(import_case(name), narrow, GetParam()).modules)
        find_or_append(modules, source);
    }
  }
  expect_clean(modules, GetParam());
}

TEST_P(OnEachArchitecture, ChecksForOverflowCompile) {
  cuda::Modules modules;
  for (const std::string name : {"bert_dynamo", "llama_past_dynamo", "resnet_legacy"}) {
    const cuda::Blueprint blueprint =
        cuda::lower(optimise(import_case(name), {}, DType::F16), {.capability = GetParam()},
                    {.checks_overflow = true});
    EXPECT_TRUE(blueprint.plan.checks_overflow);
    for (const std::string& source : blueprint.modules) find_or_append(modules, source);
  }
  expect_clean(modules, GetParam());
}

TEST(Nvrtc, PackedAndBatchInvariantKernelsCompile) {
  cuda::Modules modules;
  for (const auto narrow : {std::optional<DType>(), std::optional(DType::F16)}) {
    for (const bool is_invariant : {false, true}) {
      const cuda::Blueprint blueprint =
          cuda::lower(pack_case("bert_dynamo", narrow), {}, {.batch_invariant = is_invariant});
      for (const std::string& source : blueprint.modules) find_or_append(modules, source);
    }
  }
  expect_clean(modules, 90);
}

TEST_P(OnEachArchitecture, AStepOfGenerationCompiles) {
  const CompileOptions options{Target::Gpu, Precision::Fp16};
  const generate::Decoder decoder(
      onnx::read_model(CASES_FOLDER "/models/llama_past_dynamo/model.onnx"), options);
  const cuda::Blueprint lowered =
      cuda::lower(generate::DecoderStep(decoder, options).graph, {.capability = GetParam()}, {});
  expect_clean(lowered.modules, GetParam());
}

TEST_P(OnEachArchitecture, PagedAttentionCompilesForUsualHeads) {
  for (const auto& [kv_heads, size] : {std::pair(32, 128), {8, 128}, {4, 64}, {16, 256}}) {
    const Graph graph = parse_graph(fmt::format(R"(
        %q = input name="q" : float16[s0, 32, 1, {1}]
        %k = input name="k" : float16[s1, {0}, 64, {1}]
        %v = input name="v" : float16[s1, {0}, 64, {1}]
        %run_of = input name="run_of" : int32[s0]
        %zero = constant value=[0] : int32[1]
        %first = broadcast %zero : int32[s0]
        %end = input name="end" : int32[s0]
        %runs = input name="runs" : int32[s2, 2]
        %pages = input name="pages" : int32[s2, s3]
        %y = paged_attention %q, %k, %v, %run_of, %first, %end, %runs, %pages scale=0.125 softcap=0 score_mod=[] zero_hidden_rows=false zero_nan_rows=false rounds_masks=false score_range=65000 longest_run=64 : float16[s0, 1, 32, {1}]
        return %y)",
                                                kv_heads, size));
    const cuda::Blueprint blueprint = lower_graph(graph, {}, GetParam());
    expect_shared_memory_fits(blueprint.plan, GetParam());
    expect_clean(blueprint.modules, GetParam());
  }
}

TEST_P(OnEachArchitecture, EveryScheduleCompiles) {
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

TEST_P(OnEachArchitecture, ALongConcatCompiles) {
  const std::vector<std::string> parts(40, "%x");
  const Graph graph = parse_graph(fmt::format(R"(
      %x = input name="x" : float16[s0, s1]
      %y = concat {} axis=1 : float16[s0, 40*s1]
      return %y)",
                                              join(parts)));
  expect_clean(cuda::lower(graph, {.capability = GetParam()}, {}).modules, GetParam());
}

TEST_P(OnEachArchitecture, EveryOtherHandwrittenKernelCompiles) {
  for (const char* type : {"float16", "float64"}) {
    const Graph graph =
        parse_graph(fmt::format(R"(
        %x = input name="x" : {0}[s0, s1]
        %keys = input name="keys" : {0}[s0, s1, s2]
        %list = input name="list" : int64[s0]
        %boxes = input name="boxes" : float32[s0, s1, 4]
        %limit = input name="limit" : float32[]
        %gates = input name="gates" : {0}[1, s1, s0, 2600]
        %r = input name="r" : {0}[1, 2600, 650]
        %p = input name="p" : {0}[1, 1950]
        %first = input name="first" : {0}[2, 1, s0, 650]
        %images = input name="images" : {0}[2, s1, s2, 256]
        %regions = input name="regions" : {1}[s0, 4]
        %a = scan %x by=product : {0}[s0, s1]
        %b = sort %keys descending=true : int64[s0, s1]
        %c = scatter %x, %x, %list, %list replaces=false by=max : {0}[s0, s1]
        %d = nms %boxes, %list, %limit : bool[s0, s1]
        %e = recurrent %gates, %r, %p, %first, %list gates=4 reverses=true is_variant=false clip=0 activations=[0, 1, 10] alphas=[0, 0, 0] betas=[0, 0, 0] quantises_state=false : {0}[s1 + 2, 1, s0, 650]
        %f = cast %x : float8_e5m2fnuz[s0, s1]
        %g = cast %x : int4[s0, s1]
        %h = roi_align %images, %regions, %list ratio=0 centred=true averages=true : {0}[s0, 7, 7, 256]
        %i = roi_align %images, %regions, %list ratio=2 centred=false averages=false : {0}[s0, 7, 7, 256]
        return %a, %b, %c, %d, %e, %f, %g, %h, %i)",
                                type, type == std::string_view("float64") ? type : "float32"));
    expect_clean(lower_graph(graph, {}, GetParam()).modules, GetParam());
  }
}

TEST_P(OnEachArchitecture, ExpertsAndLinearAttentionCompile) {
  for (const char* type : {"float16", "float32"}) {
    const Graph graph = parse_graph(fmt::format(R"(
        %x = input name="x" : {0}[s0, 1, 2048]
        %chosen = input name="chosen" : int64[s0, 8]
        %floats = input name="floats" : {0}[128, 1536, 2048]
        %words = input name="words" : uint32[128, 64, 5, 1536]
        %q = input name="q" : float32[s0, s1, 16, 128]
        %given = input name="given" : {0}[s0, s1, 32, 128]
        %decay = input name="decay" : float32[s0, s1, 32, 1]
        %beta = input name="beta" : float32[s0, s1, 32]
        %state = input name="state" : float32[s0, 32, 128, 128]
        %v = cast %given : float32[s0, s1, 32, 128]
        %a = grouped_matmul %x, %floats, %chosen : {0}[s0, 8, 1536]
        %b = grouped_matmul %x, %words, %chosen bits=4 zero_point=8 : {0}[s0, 8, 1536]
        %c = linear_attention %q, %q, %v, %decay, %beta, %state corrects=true : float32[32*s0*s1 + 4096*s0, 128]
        %few = input name="few" : float32[1, s1, 1, 16]
        %gate = input name="gate" : float32[1, s1, 1, 1]
        %share = input name="share" : float32[1, s1, 1]
        %pool = input name="pool" : float32[s2, 1, 16, 16]
        %offsets = input name="offsets" : int32[s0 + 1]
        %slots = input name="slots" : int32[s0]
        %d = linear_attention %few, %few, %few, %gate, %share, %pool, %offsets, %slots corrects=false : float32[16*s0 + s1, 16]
        return %a, %b, %c, %d)",
                                                type));
    expect_clean(lower_graph(graph, {}, GetParam()).modules, GetParam());
  }
}

TEST(Nvrtc, TheFloatMatmulCompilesForWeightsThatLieEitherWay) {
  const cuda::Blueprint blueprint = lower_graph(parse_graph(R"(
      %x = input name="x" : float32[s0, 768]
      %w = input name="w" : float32[768, 768]
      %t = transpose %w order=[1, 0] : float32[768, 768]
      %y = matmul %x, %w : float32[s0, 768]
      %z = matmul %y, %t : float32[s0, 768]
      return %z)"));
  EXPECT_EQ(blueprint.modules.size(), 2);
  expect_clean(blueprint.modules, 90);
}

TEST(Nvrtc, TheKernelsForPackedWeightsCompile) {
  for (const char* types : {"int4 float16", "int4 bfloat16", "int8 bfloat16"}) {
    const std::vector<std::string> names = split(types, ' ');
    const cuda::Blueprint blueprint = lower_graph(parse_graph(fmt::format(R"(
        %x = input name="x" : {1}[s0, 4096]
        %q = constant value=... : {0}[4096, 264]
        %s = constant value=... : {1}[1, 264]
        %values = cast %q : {1}[4096, 264]
        %scales = broadcast %s : {1}[4096, 264]
        %w = mul %values, %scales : {1}[4096, 264]
        %n = norm %x axes=[1] epsilon=1e-5 centered=true : {1}[s0, 4096]
        %y = matmul %n, %w : {1}[s0, 264]
        return %y)",
                                                                          names[0], names[1])));
    EXPECT_THAT(blueprint.modules, testing::Contains(HasSubstr("unpack_weights")));
    expect_clean(blueprint.modules, 90);
  }
}

TEST(Nvrtc, EveryMatmulTilingCompiles) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float16[s0, 768]
      %w = constant value=... : float16[768, 776]
      %bias = constant value=... : float16[776]
      %residual = input name="residual" : float16[s0, 776]
      %sums = matmul %x, %w, %bias : float16[s0, 776]
      %active = gelu %sums : float16[s0, 776]
      %y = add %active, %residual : float16[s0, 776]
      %vocabulary = constant value=... : float16[776, 1001]
      %logits = matmul %y, %vocabulary : float16[s0, 1001]
      return %logits)");
  const cuda::Blueprint blueprint = cuda::lower(graph, {}, {.tunes = true});
  EXPECT_EQ(blueprint.plan.variants.at(0).size(),
            cuda::all_tilings().size() + 3);  // And the GEMV, the skinny GEMM and cuBLASLt.
  expect_shared_memory_fits(blueprint.plan, 90);
  expect_clean(blueprint.modules, 90);
}

TEST(Nvrtc, QuantisedMatmulsCompile) {
  for (const auto& [left, right] :
       {std::pair("uint8", "int8"), {"float8_e4m3fn", "float8_e4m3fn"}}) {
    const Graph graph = parse_graph(fmt::format(R"(
        %x = input name="x" : {0}[s0, 768]
        %w = constant value=... : {1}[768, 768]
        %scale = constant value=... : float32[768]
        %residual = input name="residual" : {0}[s0, 768]
        %sums = quantised_matmul %x, %w, %scale, %scale : float16[s0, 768]
        %wide = cast %sums : float32[s0, 768]
        %more = cast %residual : float32[s0, 768]
        %both = add %wide, %more : float32[s0, 768]
        %y = saturate %both : {0}[s0, 768]
        return %y)",
                                                left, right));
    expect_clean(lower_graph(graph).modules, 90);
  }
}

TEST(Nvrtc, EveryConvolutionTilingCompiles) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float16[s0, s1, s2, 72]
      %w = constant value=... : float16[3, 3, 72, 256]
      %bias = constant value=... : float16[256]
      %residual = input name="residual" : float16[s0, s1, s2, 256]
      %sums = conv %x, %w, %bias before=[1, 1] strides=[1, 1] dilations=[1, 1] groups=1 pads_weights=false : float16[s0, s1, s2, 256]
      %y = add %sums, %residual : float16[s0, s1, s2, 256]
      return %y)");
  const cuda::Blueprint blueprint = cuda::lower(graph, {}, {.tunes = true});
  EXPECT_EQ(blueprint.plan.variants.at(0).size(), cuda::all_tilings().size());
  expect_clean(blueprint.modules, 90);
}

TEST(Nvrtc, OnlyNarrowTilesOfLongLinesShareTaps) {
  const auto modules_of = [](int side, const char* tiling) {
    const Graph graph = parse_graph(fmt::format(R"(
        %x = input name="x" : float16[s0, {0}, {0}, 256]
        %w = constant value=... : float16[3, 3, 256, 256]
        %y = conv %x, %w before=[1, 1] strides=[1, 1] dilations=[1, 1] groups=1 pads_weights=false : float16[s0, {0}, {0}, 256]
        return %y)",
                                                side));
    return cuda::lower(graph, {}, {.matmul = tiling}).modules;
  };
  const auto shares = testing::Contains(HasSubstr("SHARED_TAPS = 3"));
  EXPECT_THAT(modules_of(56, "128x64"), shares);
  EXPECT_THAT(modules_of(2, "128x64"), Not(shares));
  EXPECT_THAT(modules_of(56, "128x256s"), Not(shares));
}

TEST(Nvrtc, ALongFilterSharesMoreThanTwoTaps) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float16[s0, 500, 64]
      %w = constant value=... : float16[32, 64, 64]
      %y = conv %x, %w before=[16] strides=[1] dilations=[1] groups=1 pads_weights=false : float16[s0, 500, 64]
      return %y)");
  EXPECT_THAT(cuda::lower(graph, {}, {.matmul = "128x64"}).modules,
              testing::Contains(HasSubstr("SHARED_TAPS = 4;")));
}

TEST(Nvrtc, TheSlowPathForZeroPaddingCompilesInEveryTiling) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float16[s0, s1, s2, 3]
      %w = constant value=... : float16[7, 7, 3, 256]
      %y = conv %x, %w before=[3, 3] strides=[2, 2] dilations=[1, 1] groups=1 pads_weights=false : float16[s0, div(s1 + 1, 2), div(s2 + 1, 2), 256]
      return %y)");
  const cuda::Blueprint blueprint = cuda::lower(graph, {}, {.tunes = true});
  EXPECT_THAT(blueprint.modules, testing::Contains(HasSubstr("IS_ZERO_PADDED = true")));
  expect_clean(blueprint.modules, 90);
}

TEST_P(OnEachArchitecture, DepthwiseConvolutionsAndPoolingsCompile) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float16[s0, 56, 56, 96]
      %w = constant value=... : float16[3, 3, 1, 96]
      %v = constant value=... : float16[7, 7, 1, 96]
      %a = conv %x, %w before=[1, 1] strides=[2, 2] dilations=[1, 1] groups=96 pads_weights=false : float16[s0, 28, 28, 96]
      %b = conv %a, %v before=[3, 3] strides=[1, 1] dilations=[1, 1] groups=96 pads_weights=false : float16[s0, 28, 28, 96]
      %y = pool %b before=[1, 1] strides=[2, 2] dilations=[1, 1] taps=[3, 3] by=max : float16[s0, 14, 14, 96]
      return %y)");
  const cuda::Blueprint blueprint = lower_graph(graph, {}, GetParam());
  EXPECT_THAT(step_names(blueprint.plan), testing::ElementsAre("conv", "conv", "pool"));
  expect_clean(blueprint.modules, GetParam());
}

TEST(Nvrtc, ConvolutionsOfOneAndOfThreeAxesCompile) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float16[s0, s1, s2, s3, 168]
      %line = input name="line" : float16[s0, s1, 168]
      %w = constant value=... : float16[3, 3, 3, 56, 168]
      %v = constant value=... : float16[3, 3, 3, 1, 168]
      %far = constant value=... : float16[3, 168, 64]
      %long = constant value=... : float16[31, 1, 64]
      %a = conv %x, %w before=[1, 1, 1] strides=[1, 1, 1] dilations=[1, 1, 1] groups=3 pads_weights=false : float16[s0, s1, s2, s3, 168]
      %b = conv %a, %v before=[1, 1, 1] strides=[1, 1, 1] dilations=[1, 1, 1] groups=168 pads_weights=false : float16[s0, s1, s2, s3, 168]
      %c = conv %line, %far before=[512] strides=[1] dilations=[256] groups=1 pads_weights=false : float16[s0, s1, 64]
      %d = conv %c, %long before=[15] strides=[1] dilations=[1] groups=64 pads_weights=false : float16[s0, s1, 64]
      return %b, %d)");
  const cuda::Modules modules = cuda::lower(graph, {}, {}).modules;
  for (const char* part : {"AXES = 1", "AXES = 3", "large_depthwise"})
    EXPECT_THAT(modules, testing::Contains(HasSubstr(part)));
  expect_clean(modules, 90);
}

TEST(Nvrtc, WindowsOverAHalvedImageAreOptimised) {
  for (const char* type : {"float16", "float32"}) {
    const Graph graph = parse_graph(fmt::format(R"(
        %x = input name="x" : {0}[s0, s1, s2, 64]
        %w = constant value=... : {0}[5, 5, 1, 64]
        %v = constant value=... : {0}[3, 3, 64, 64]
        %a = conv %x, %w before=[2, 2] strides=[2, 2] dilations=[1, 1] groups=64 pads_weights=false : {0}[{1}]
        %b = conv %a, %w before=[2, 2] strides=[1, 1] dilations=[1, 1] groups=64 pads_weights=false : {0}[{1}]
        %y = conv %b, %v before=[1, 1] strides=[1, 1] dilations=[1, 1] groups=1 pads_weights=false : {0}[{1}]
        return %y)",
                                                type, "s0, div(s1 + 1, 2), div(s2 + 1, 2), 64"));
    expect_clean(lower_graph(graph).modules, 90);
  }
}

TEST(Nvrtc, AShiftThatPtxasGetsWrongIsNotOptimised) {
  const auto log_of = [](int bits) {
    const std::string source = fmt::format("__global__ void shift(long* x) {{ *x <<= {}; }}", bits);
    return cuda::compile_modules({source}, "sm_90a")[0].log;
  };
  EXPECT_THAT(log_of(31), HasSubstr("not optimised"));
  EXPECT_THAT(log_of(30), Not(HasSubstr("not optimised")));
}

TEST(Nvrtc, PairsCompile) {
  // Channels, groups, and the filters of each convolution.
  for (const auto [channels, groups, middle, columns] : {std::array{64, 1, 64, 256},
                                                         {128, 1, 128, 512},
                                                         {72, 1, 104, 264},
                                                         {24, 24, 24, 24},
                                                         {32, 32, 32, 64}}) {
    const Graph graph =
        parse_graph(fmt::format(R"(
        %x = input name="x" : float16[s0, 56, 56, {0}]
        %residual = input name="residual" : float16[s0, 56, 56, {4}]
        %w = constant value=... : float16[3, 3, {1}, {3}]
        %b = constant value=... : float16[{3}]
        %last = constant value=... : float16[{3}, {4}]
        %last_b = constant value=... : float16[{4}]
        %c = conv %x, %w, %b before=[1, 1] strides=[1, 1] dilations=[1, 1] groups={2} pads_weights=false : float16[s0, 56, 56, {3}]
        %m = abs %c : float16[s0, 56, 56, {3}]
        %p = matmul %m, %last, %last_b : float16[s0, 56, 56, {4}]
        %y = add %p, %residual : float16[s0, 56, 56, {4}]
        return %y)",
                                channels, channels / groups, groups, middle, columns));
    const cuda::Blueprint blueprint = cuda::lower(graph, {}, {.matmul = "paired"});
    EXPECT_THAT(step_names(blueprint.plan), testing::ElementsAre("conv_bias_abs_matmul_bias_add"));
    expect_clean(blueprint.modules, 90);
  }
}

TEST(Nvrtc, APrologueCompilesInEveryTiling) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float16[s0, 200]
      %scale = constant value=... : float16[1, 200]
      %w = constant value=... : float16[200, 128]
      %scales = broadcast %scale : float16[s0, 200]
      %scaled = mul %x, %scales : float16[s0, 200]
      %y = matmul %scaled, %w : float16[s0, 128]
      return %y)");
  const cuda::Blueprint blueprint = cuda::lower(graph, {}, {.tunes = true});
  EXPECT_EQ(blueprint.plan.steps.size(), 1);
  expect_clean(blueprint.modules, 90);
}

TEST_P(OnEachArchitecture, TheStatisticsOfAnImageCompile) {
  const Graph graph = parse_graph(R"(
      %x = input name="x" : float16[s0, s1, 32, 10]
      %y = norm %x axes=[1, 3] epsilon=1e-5 centered=true : float16[s0, s1, 32, 10]
      return %y)");
  const cuda::Blueprint blueprint = lower_graph(graph, {}, GetParam());
  EXPECT_EQ(step_names(blueprint.plan).front(), "statistics");
  expect_clean(blueprint.modules, GetParam());
}

INSTANTIATE_TEST_SUITE_P(Nvrtc, OnEachArchitecture, testing::Values(90));
INSTANTIATE_TEST_SUITE_P(Slow, OnEachArchitecture, testing::Values(75, 80, 86, 89, 100, 120));

struct AttentionForm {
  const char* type;
  int key_size, value_size;
  const char* mask_rows;
  double softcap;
  /// If not, the score_mod has every kind of step, and masks are rounded.
  bool is_additive = true;
};

class EveryAttentionTiling : public testing::TestWithParam<AttentionForm> {};

TEST_P(EveryAttentionTiling, Compiles) {
  const auto [type, key_size, value_size, mask_rows, softcap, is_additive] = GetParam();
  const bool rounds = !is_additive && std::string_view(type) != "float32";
  const Graph graph = parse_graph(
      fmt::format(R"(
      %q = input name="q" : {0}[s0, 4, s1, {1}]
      %k = input name="k" : {0}[s0, 2, s2, {1}]
      %v = input name="v" : {0}[s0, 2, s2, {2}]
      %m = input name="m" : float32[s0, 1, {3}, s2]
      %b = broadcast %m : float32[s0, 4, s1, s2]
      %n = is_nan %b : bool[s0, 4, s1, s2]
      %f = cast %n : float32[s0, 4, s1, s2]
      %y = attention %q, %k, %v, {5} scale=0.125 softcap={4} score_mod=[{6}] zero_hidden_rows=true zero_nan_rows=true rounds_masks={7} score_range=65000 : {0}[s0, s1, 4, {2}]
      return %y)",
                  type, key_size, value_size, mask_rows, softcap, is_additive ? "%b" : "%b, %f",
                  is_additive ? "add" : "add, fill(-1e4), mul(2), max(-5e4)", rounds));
  for (const int capability : {86, 90}) {
    const cuda::Blueprint blueprint = lower_graph(graph, {}, capability);
    EXPECT_EQ(step_names(blueprint.plan).back(), "attention_bias");
    expect_shared_memory_fits(blueprint.plan, capability);
    expect_clean(blueprint.modules, capability);
  }
}

INSTANTIATE_TEST_SUITE_P(Nvrtc, EveryAttentionTiling,
                         testing::ValuesIn(std::vector<AttentionForm>{
                             {"float16", 64, 64, "1", 0},
                             {"bfloat16", 128, 128, "1", 30},
                             {"float16", 128, 128, "s1", 0},
                             {"bfloat16", 40, 64, "s1", 30},
                             {"float16", 256, 256, "s1", 0},
                             {"float16", 256, 256, "1", 0},
                             {"float16", 21, 7, "1", 0},
                             {"float32", 64, 64, "1", 0},
                             {"float32", 128, 96, "s1", 0},
                             {"float32", 256, 256, "1", 30},
                             {"float16", 64, 64, "1", 0, false},
                             {"bfloat16", 128, 128, "1", 0, false},
                             {"float16", 128, 128, "s1", 0, false},
                             {"float32", 64, 64, "1", 0, false}}));

TEST(Nvrtc, OneModelCompilesForOtherArchitectures) {
  for (const int capability : {75, 86, 89, 100, 120}) {
    const cuda::Blueprint blueprint =
        lower_graph(import_case("bert_dynamo"), DType::BF16, capability);
    expect_shared_memory_fits(blueprint.plan, capability);
    expect_clean(blueprint.modules, capability);
  }
}

class WithoutWgmma : public testing::TestWithParam<int> {
 protected:
  /// Lowers the graph with no library, and in every tiling if it `tunes`.
  static cuda::Blueprint compiled(const std::string& text, bool tunes, bool allows_tf32 = false) {
    cuda::Blueprint blueprint = cuda::lower(optimise(parse_graph(text), {}),
                                            {.capability = GetParam(), .has_cublas = false},
                                            {.allows_tf32 = allows_tf32, .tunes = tunes});
    expect_shared_memory_fits(blueprint.plan, GetParam());
    expect_clean(blueprint.modules, GetParam());
    return blueprint;
  }
};

TEST_P(WithoutWgmma, EveryTilingCompiles) {
  const cuda::Blueprint blueprint = compiled(R"(
      %x = input name="x" : float16[s0, s1, s2, 72]
      %w = constant value=... : float16[3, 3, 72, 256]
      %v = constant value=... : float16[256, 264]
      %bias = constant value=... : float16[264]
      %residual = input name="residual" : float16[s0, s1, s2, 264]
      %a = conv %x, %w before=[1, 1] strides=[1, 1] dilations=[1, 1] groups=1 pads_weights=false : float16[s0, s1, s2, 256]
      %sums = matmul %a, %v, %bias : float16[s0, s1, s2, 264]
      %active = gelu %sums : float16[s0, s1, s2, 264]
      %y = add %active, %residual : float16[s0, s1, s2, 264]
      return %y)",
                                             true);
  EXPECT_THAT(step_names(blueprint.plan), testing::SizeIs(2));
  EXPECT_THAT(blueprint.modules, testing::Contains(HasSubstr("mma_128x128m")).Times(2));
}

TEST_P(WithoutWgmma, EveryTypeAndFamilyCompiles) {
  const auto names = {"GEMM, TF32", "GEMM, float32",       "GEMM, int8",
                      "GEMM, FP8",  "GEMV, 4-bit weights", "attention, decoding"};
  for (const KernelCheck& check : kernel_checks()) {
    if (contains(names, check.name))
      compiled(check.graph, false, check.precision == Precision::Tf32);
  }
}

INSTANTIATE_TEST_SUITE_P(Nvrtc, WithoutWgmma, testing::Values(75, 89));

TEST(Nvrtc, AVirtualArchitectureGivesPtx) {
  EXPECT_THAT(cuda::compile_modules({"__global__ void nothing() {}"}, "compute_86")[0].image,
              HasSubstr(".target sm_86"));
}

TEST(Nvrtc, ASecondCompilationComesFromTheCache) {
  const cuda::Modules sources = {"extern \"C\" __global__ void nothing() {}"};
  const cuda::Cubin first = cuda::compile_modules(sources, "sm_80")[0],
                    second = cuda::compile_modules(sources, "sm_80")[0];
  EXPECT_TRUE(second.was_cached);
  EXPECT_EQ(first.image, second.image);
  EXPECT_NE(first.image, cuda::compile_modules(sources, "sm_86")[0].image);
}

TEST(Nvrtc, AnotherInstanceOfTheLibraryHasItsOwnCode) {
  const SharedLibrary first(cuda::nvrtc_path());
  const auto version_in = [](const SharedLibrary& x) {
    return x.function<int(int*, int*)>("nvrtcVersion");
  };
  const auto version = version_in(first.another_instance());
  EXPECT_NE(version, version_in(first));
  int major = 0, minor = 0;
  EXPECT_EQ(version(&major, &minor), 0);
  EXPECT_EQ(1000 * major + 10 * minor, cuda::nvrtc_version());
}

TEST(Nvrtc, AnErrorShowsTheLog) {
  EXPECT_THAT([] { cuda::compile_modules({"int x = missing;"}, "sm_80"); },
              throws_with<SystemError>("\"missing\" is undefined"));
}

}  // namespace
}  // namespace kiln
