// Checks plans from their calls alone, without trusting what steps say that they read and write.

#include <climits>
#include <set>

#include "ir/text_form.h"
#include "support/algorithm.h"
#include "unit/fixtures.h"

namespace kiln {
namespace {

using plan::Buffer;
using testing::ElementsAre;

std::set<int> buffers_of(const cuda::Variant& variant) {
  std::set<int> buffers;
  for (const cuda::Call& call : variant.calls) {
    for (const int buffer : cuda::buffers_of(call)) buffers.insert(buffer);
  }
  return buffers;
}

void expect_launchable(const cuda::Variant& variant, SizeValues sizes) {
  // The launch that bounds an attention's scores is left out at most sizes.
  const auto is_optional = [](const cuda::KernelCall& call) {
    return call.entry == "score_bounds_kernel";
  };
  for (const cuda::Call& call : variant.calls) {
    const auto* kernel = std::get_if<cuda::KernelCall>(&call);
    if (!kernel || kernel->rounds.evaluate(sizes) == 0) continue;
    EXPECT_THAT(kernel->blocks.evaluate(sizes),
                testing::AllOf(testing::Ge(is_optional(*kernel) ? 0 : 1), testing::Le(INT_MAX)));
    EXPECT_LE(kernel->threads, 1024);
  }
}

/// Plays the plan, noting whose data each range of the arena holds. Steps run in order, so each
/// hazard is ordered if every read finds its own buffer's data still whole.
void expect_sound(const cuda::LaunchPlan& plan, const Extents& sizes) {
  const cuda::LaunchBinding binding = cuda::bind_launches(plan, sizes);
  const auto overlap = [&](int a, int b) {
    return binding.offsets[a] < binding.offsets[b] + binding.bytes[b] &&
           binding.offsets[b] < binding.offsets[a] + binding.bytes[a];
  };
  std::set<int> written, intact;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (!binding.variants[i]) continue;
    SCOPED_TRACE(fmt::format("step {}: {}", i, plan.steps[i].name));
    expect_launchable(*binding.variants[i], sizes);
    std::set<int> touched = buffers_of(*binding.variants[i]);
    std::erase_if(touched, [&](int buffer) {
      return plan.buffers[buffer].kind != Buffer::Temporary || binding.bytes[buffer] == 0;
    });
    const auto is_new = [&](int buffer) { return !written.contains(buffer); };
    for (const int buffer : touched) {
      EXPECT_EQ(binding.offsets[buffer] % plan::kAlignment, 0);
      EXPECT_LE(binding.offsets[buffer] + binding.bytes[buffer], binding.arena_bytes);
      EXPECT_TRUE(is_new(buffer) ? !contains(plan.steps[i].reads, buffer)
                                 : intact.contains(buffer));
      for (const int other : touched) {
        const bool is_in_place = contains(plan.buffers[buffer].overwrites, other) &&
                                 binding.offsets[buffer] == binding.offsets[other];
        EXPECT_TRUE(other == buffer || !is_new(buffer) || !overlap(buffer, other) || is_in_place);
      }
    }
    for (const int buffer : touched) {
      if (!written.insert(buffer).second) continue;
      std::erase_if(intact, [&](int old) { return overlap(old, buffer); });
      intact.insert(buffer);
    }
  }
}

/// Where steps run side by side, any two that meet in memory must be ordered, unless both only
/// read, or the later one fills a part of a Concat's result that nothing has touched before.
void expect_ordered(const cuda::LaunchPlan& plan, const cuda::LaunchBinding& binding) {
  const auto meet = [&](int a, int b) {
    if (binding.bytes[a] == 0 || binding.bytes[b] == 0) return false;
    if (plan.buffers[a].kind != Buffer::Temporary || plan.buffers[b].kind != Buffer::Temporary)
      return a == b;
    return binding.offsets[a] < binding.offsets[b] + binding.bytes[b] &&
           binding.offsets[b] < binding.offsets[a] + binding.bytes[a];
  };
  const auto touched = mapped(binding.variants, [](const cuda::Variant* variant) {
    return variant ? buffers_of(*variant) : std::set<int>();
  });
  const auto writes = [&](int step, int buffer) {
    return plan.buffers[buffer].kind != Buffer::Input && !contains(plan.steps[step].reads, buffer);
  };
  const auto is_filled = [&](int buffer) {
    return std::ranges::count_if(plan.steps, [&](const plan::Step& step) {
             return contains(step.writes, buffer);
           }) > 1;
  };
  const auto clash = [&](int early, int a, int late, int b) {
    if (a == b && is_filled(a))
      return contains(plan.steps[early].writes, a) && contains(plan.steps[late].reads, a);
    return meet(a, b) && (writes(early, a) || writes(late, b));
  };
  std::vector<std::set<int>> ancestors(binding.waits.size());
  for (int late = 0; late < std::ssize(binding.waits); ++late) {
    for (const int step : binding.waits[late]) {
      ancestors[late].insert(step);
      ancestors[late].insert(ancestors[step].begin(), ancestors[step].end());
    }
    for (int early = 0; early < late; ++early) {
      for (const int a : ancestors[late].contains(early) ? std::set<int>() : touched[early]) {
        for (const int b : touched[late])
          EXPECT_FALSE(clash(early, a, late, b)) << early << " " << late;
      }
    }
  }
}

TEST(Plans, AreSoundAtEverySize) {
  for (const std::string& name : model_cases()) {
    SCOPED_TRACE(name);
    for (const auto narrow : {std::optional<DType>(), std::optional(DType::F16)}) {
      const cuda::LaunchPlan plan = lower_graph(import_case(name), narrow).plan;
      // An image has three open sizes, and would outgrow any card.
      for (const int64_t scale : {0, 1, 3, contains(transformer_cases(), name) ? 200 : 20}) {
        const Extents sizes = mapped(sizes_of_case(name), [&](int64_t x) { return x * scale; });
        expect_sound(plan, sizes);
        expect_ordered(plan, cuda::bind_launches(plan, sizes));
      }
    }
  }
}

TEST(Plans, BranchesRunSideBySideUnlessEachFillsTheDevice) {
  const cuda::LaunchPlan plan = lower_graph(parse_graph(R"(
      %x = input name="x" : float32[s0, 64]
      %a = softmax %x axes=[1] : float32[s0, 64]
      %b = softmax %a axes=[0] : float32[s0, 64]
      %c = scan %x by=sum : float32[s0, 64]
      %d = scan %c by=sum : float32[s0, 64]
      %e = add %b, %d : float32[s0, 64]
      %f = scan %e by=sum : float32[s0, 64]
      return %f)"))
                                    .plan;
  const cuda::LaunchBinding small = cuda::bind_launches(plan, Extents{8});
  EXPECT_EQ(std::ranges::count_if(small.waits, [](const auto& steps) { return steps.empty(); }), 2);
  expect_ordered(plan, small);
  EXPECT_THAT(cuda::bind_launches(plan, Extents{1 << 20}).waits, testing::IsEmpty());
  int64_t last = 0;
  for (int64_t rows = 1; rows < 1 << 20; rows += 1 + rows / 8) {
    const int64_t bytes = cuda::bind_launches(plan, Extents{rows}).arena_bytes;
    EXPECT_GE(bytes, last) << rows;
    last = bytes;
  }
}

TEST(Plans, FewRowsGetTheGemvBecauseItIsCheaper) {
  const cuda::LaunchPlan plan = lower_graph(parse_graph(R"(
      %x = input name="x" : float16[s0, 2048]
      %w = constant value=... : float16[2048, 2048]
      %y = matmul %x, %w : float16[s0, 2048]
      return %y)"))
                                    .plan;
  const auto chosen = [&](int64_t rows) {
    return cuda::bind_launches(plan, Extents{rows}).variants.at(0)->name;
  };
  EXPECT_EQ(chosen(1), "gemv4");
  // Weights as large as these are streamed through shared memory.
  EXPECT_EQ(chosen(16), "multistage16");
  EXPECT_THAT(chosen(17), testing::Not(testing::HasSubstr("gemv")));
}

TEST(Plans, NoGemvIsCompiledWhereOneItemHasManyRows) {
  const cuda::Blueprint blueprint = lower_graph(parse_graph(R"(
      %x = input name="x" : float16[s0, 7, 7, 512]
      %w = constant value=... : float16[512, 512]
      %y = matmul %x, %w : float16[s0, 7, 7, 512]
      return %y)"));
  EXPECT_THAT(blueprint.modules, testing::Each(testing::Not(testing::HasSubstr("gemv"))));
}

TEST(Plans, AGuardThatLeavesNoVariantIsNamed) {
  const cuda::LaunchPlan plan = lower_graph(parse_graph(R"(
      %x = input name="x" : int8[s0, 64]
      %w = constant value=... : int8[64, 64]
      %y = quantised_matmul %x, %w : int32[s0, 64]
      return %y)"))
                                    .plan;
  EXPECT_THAT([&] { cuda::bind_launches(plan, Extents{int64_t{1} << 31}); },
              throws_with("the number of rows is 2147483648, and the GPU's kernels take at most"));
}

TEST(Plans, OnlyOneVariantCanRunAnEmptySum) {
  const Graph graph = parse_graph(R"(
      %a = input name="a" : float16[8, s0]
      %b = input name="b" : float16[s0, 8]
      %q = input name="q" : float16[1, 2, s1, 64]
      %k = input name="k" : float16[1, 2, s0, 64]
      %c = matmul %a, %b : float16[8, 8]
      %y = attention %q, %k, %k scale=0.125 softcap=0 score_mod=[] zero_hidden_rows=false zero_nan_rows=false rounds_masks=false score_range=65000 : float16[1, s1, 2, 64]
      return %c, %y)");
  const auto can_run = [](const cuda::Variant& x) { return x.can_run(Extents{0, 1}); };
  const cuda::LaunchPlan plan = cuda::lower(graph, {}, {.tunes = true}).plan;
  ASSERT_EQ(plan.variants.size(), 2);
  for (const cuda::Variants& variants : plan.variants)
    EXPECT_EQ(std::ranges::count_if(variants, can_run), 1);
}

TEST(Plans, CudnnIsNotOfferedMorePaddingOnOneSide) {
  const auto offers_cudnn = [](int result) {
    const Graph graph = parse_graph(fmt::format(R"(
        %x = input name="x" : float32[1, 8, 8, 32]
        %w = constant value=... : float32[3, 3, 32, 32]
        %y = conv %x, %w before=[1, 1] strides=[1, 1] dilations=[1, 1] groups=1 pads_weights=false : float32[1, {0}, {0}, 32]
        return %y)",
                                                result));
    return contains(mapped(cuda::lower(graph, {.has_cudnn = true}, {}).plan.variants.at(0),
                           std::mem_fn(&cuda::Variant::name)),
                    "library");
  };
  EXPECT_TRUE(offers_cudnn(8));
  EXPECT_FALSE(offers_cudnn(7));
}

class Bert : public testing::TestWithParam<const char*> {};

TEST_P(Bert, ALayerIsSevenLaunchesInFloat16) {
  const cuda::LaunchPlan plan = lower_graph(import_case(GetParam()), DType::F16).plan;
  const std::vector<std::string> names = step_names(plan);
  // From one layer's attention to the next one's. The block mask was made before, once for them
  // all.
  const size_t first = std::ranges::find(names, "attention_bias") - names.begin();
  EXPECT_THAT(sublist(names, first, first + 8),
              ElementsAre("attention_bias", "matmul_bias_add", "layer_norm", "matmul_bias_gelu",
                          "matmul_bias_add", "layer_norm", "matmul_bias", "attention_bias"));
  EXPECT_LE(first, 6);
  const Extents sizes = sizes_of_case(GetParam());
  for (const cuda::Variant* variant : cuda::bind_launches(plan, sizes).variants) {
    int64_t launches = 0;
    for (const cuda::Call& call : variant->calls) launches += cuda::launches_of(call, sizes);
    EXPECT_EQ(launches, 1);
  }
}

TEST_P(Bert, ItsMaskIsReadByKeyAlone) {
  const cuda::Modules modules = lower_graph(import_case(GetParam()), DType::F16).modules;
  EXPECT_THAT(modules, testing::Contains(testing::HasSubstr("VARIES_BY_QUERY = false")));
}

INSTANTIATE_TEST_SUITE_P(Plans, Bert,
                         testing::Values("bert_dynamo", "bert_legacy", "bert_classic_legacy",
                                         "bert_opset23", "bert_ortfused"));

TEST(Plans, EveryAttentionOfEveryModelIsFused) {
  for (const std::string& name : transformer_cases()) {
    const Graph graph = import_case(name);
    const auto count = std::ranges::count_if(graph.nodes(), &Node::is<op::Softmax, op::Attention>);
    ASSERT_GE(count, 2);
    for (const auto narrow : {std::optional<DType>(), std::optional(DType::F16)}) {
      const cuda::Blueprint blueprint = lower_graph(graph, narrow);
      const auto is_attention = [](const std::string& step) {
        return step.starts_with("attention");
      };
      EXPECT_EQ(std::ranges::count_if(step_names(blueprint.plan), is_attention), count) << name;
      EXPECT_THAT(blueprint.unfused, testing::IsEmpty()) << name;
    }
  }
}

TEST(Plans, NoMaskOrScoreIsStoredForEveryPairOfTokens) {
  for (const std::string& name : transformer_cases()) {
    const cuda::LaunchPlan plan = lower_graph(import_case(name), DType::F16).plan;
    const Extents sizes(sizes_of_case(name).size(), 1 << 14);
    // With every size this large, a value of batch * queries * keys bytes would dwarf the others.
    for (const Buffer& buffer : plan.buffers)
      EXPECT_LT(buffer.bytes.evaluate(sizes), int64_t{1} << 41) << name;
  }
}

TEST(Plans, ActivationsTakeLittleMoreThanTheLargestOfThem) {
  const cuda::LaunchPlan plan = lower_graph(import_case("bert_dynamo"), DType::F16).plan;
  const cuda::LaunchBinding binding = cuda::bind_launches(plan, Extents(6, 64));
  int64_t largest = 0;
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    if (plan.buffers[i].kind == Buffer::Temporary) largest = std::max(largest, binding.bytes[i]);
  }
  EXPECT_LT(binding.arena_bytes, 2 * largest);
}

/// The name of each step and of its variant, where every open size is 64.
std::vector<std::string> steps_of(const std::string& graph) {
  const cuda::LaunchPlan plan = lower_graph(parse_graph(graph)).plan;
  const cuda::LaunchBinding binding = cuda::bind_launches(plan, Extents(2, 64));
  return mapped(sequence(0, static_cast<int>(plan.steps.size())),
                [&](int i) { return plan.steps[i].name + " " + binding.variants[i]->name; });
}

using testing::StartsWith;

TEST(GeneratedKernels, AMeanOverPixelsReadsWhatAnEpilogueHasStored) {
  EXPECT_THAT(steps_of(R"(%x = input name="x" : float16[s0, 3136, 64]
                          %w = constant value=... : float16[64, 96]
                          %a = matmul %x, %w : float16[s0, 3136, 96]
                          %b = tanh %a : float16[s0, 3136, 96]
                          %m = reduce %b by=mean axes=[1] : float16[s0, 1, 96]
                          return %b, %m)"),
              ElementsAre(StartsWith("matmul_tanh"), StartsWith("mean")));
}

TEST(GeneratedKernels, ASumThatWaitsForALaterProductIsStoredInPlaceOfItsTerms) {
  EXPECT_THAT(steps_of(R"(%x = input name="x" : float16[s0, 64]
                          %w = constant value=... : float16[64, 64]
                          %a = matmul %x, %w : float16[s0, 64]
                          %b = add %a, %x : float16[s0, 64]
                          %z = input name="z" : float16[s0, 32]
                          %v = constant value=... : float16[32, 64]
                          %c = matmul %z, %v : float16[s0, 64]
                          %y = mul %b, %c : float16[s0, 64]
                          return %y)"),
              ElementsAre(StartsWith("matmul_add "), StartsWith("matmul_mul ")));
}

TEST(GeneratedKernels, ANormAndItsRotaryAreOneKernel) {
  EXPECT_THAT(steps_of(R"(%x = input name="x" : float32[s0, 512, 128]
                          %n = norm %x axes=[2] epsilon=0.001 centered=false : float32[s0, 512, 128]
                          %low = slice %n starts=[0, 0, 0] steps=[1, 1, 1] : float32[s0, 512, 64]
                          %high = slice %n starts=[0, 0, 64] steps=[1, 1, 1] : float32[s0, 512, 64]
                          %minus = neg %high : float32[s0, 512, 64]
                          %turned = concat %minus, %low axis=2 : float32[s0, 512, 128]
                          %y = add %n, %turned : float32[s0, 512, 128]
                          return %y)"),
              ElementsAre(StartsWith("rms_norm")));
}

TEST(GeneratedKernels, ANormIsRolledAsItIsStored) {
  EXPECT_THAT(steps_of(R"(%x = input name="x" : float32[s0, 56, 384]
                          %n = norm %x axes=[2] epsilon=0.001 centered=true : float32[s0, 56, 384]
                          %head = slice %n starts=[0, 0, 0] steps=[1, 1, 1] : float32[s0, 3, 384]
                          %tail = slice %n starts=[0, 3, 0] steps=[1, 1, 1] : float32[s0, 53, 384]
                          %y = concat %tail, %head axis=1 : float32[s0, 56, 384]
                          return %y)"),
              ElementsAre("layer_norm resident16x6"));
}

}  // namespace
}  // namespace kiln
