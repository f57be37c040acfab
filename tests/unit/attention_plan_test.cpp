// Which kernels an attention gets, and how they read its terms.

#include "ir/text_form.h"
#include "support/algorithm.h"
#include "targets/cuda/libraries/nvrtc.h"
#include "unit/fixtures.h"

namespace kiln {
namespace {

using testing::HasSubstr, testing::Not;

/// `terms` ends in %t, which is added to the scores of [s0, 2, length, size].
cuda::Blueprint lower_attention(std::string_view length, int size, std::string_view terms) {
  return lower_graph(parse_graph(fmt::format(R"(
      %q = input name="q" : float16[s0, 2, {0}, {1}]
      {2}
      %w = cast %t : float32[s0, 2, {0}, {0}]
      %y = attention %q, %q, %q, %w scale=0.125 softcap=0 score_mod=[add] zero_hidden_rows=false zero_nan_rows=false rounds_masks=true score_range=65000 : float16[s0, {0}, 2, {1}]
      return %y)",
                                             length, size, terms)));
}

cuda::Blueprint lower_with_shared_bias(std::string_view length, int size) {
  return lower_attention(length, size,
                         fmt::format(R"(
      %b = input name="b" : float16[1, 2, {0}, {0}]
      %t = broadcast %b : float16[s0, 2, {0}, {0}])",
                                     length));
}

std::string wgmma_source(const cuda::Blueprint& blueprint) {
  for (const std::string& source : blueprint.modules) {
    if (source.find("flash_wgmma") != std::string::npos) return source;
  }
  return "";
}

TEST(AttentionPlans, ManyShortSequencesTakeSmallTiles) {
  const cuda::LaunchPlan plan = lower_with_shared_bias("s1", 32).plan;
  const auto variant_at = [&](int64_t batch, int64_t length) {
    return cuda::bind_launches(plan, Extents{batch, length}).variants.back()->name;
  };
  EXPECT_EQ(variant_at(2048, 49), "short");
  EXPECT_EQ(variant_at(1, 49), "128x128");
  EXPECT_EQ(variant_at(2048, 197), "128x128");
}

TEST(AttentionPlans, ASharedBiasIsPrefetchedInWholeVectors) {
  for (const std::string_view length : {"197", "s1"}) {
    const cuda::Blueprint blueprint = lower_with_shared_bias(length, 64);
    EXPECT_THAT(wgmma_source(blueprint), HasSubstr("struct BlockLoads { Packed<half, 8>"));
    EXPECT_THAT(wgmma_source(blueprint), Not(HasSubstr("Packed<half, 1>")));
    EXPECT_THAT(step_names(blueprint.plan), Not(testing::Contains("block_mask")));
  }
}

TEST(AttentionPlans, WhatAllBlocksShareIsLoadedOnce) {
  const cuda::Blueprint blueprint = lower_attention("1024", 64, R"(
      %c = input name="columns" : float16[s0, 2, 1024, 1, 64]
      %b = broadcast %c : float16[s0, 2, 1024, 16, 64]
      %t = reshape %b : float16[s0, 2, 1024, 1024])");
  EXPECT_THAT(wgmma_source(blueprint), HasSubstr("struct TileLoads { Packed<half, 2>"));
  EXPECT_THAT(wgmma_source(blueprint), HasSubstr("struct BlockLoads { }"));
}

TEST(AttentionPlans, PrefetchesFitTheRegisters) {
  for (const int size : {32, 64, 128, 256}) {
    const cuda::Blueprint blueprint = lower_with_shared_bias("s1", size);
    for (const auto& cubin : cuda::compile_modules(blueprint.modules, "sm_90a")) {
      EXPECT_THAT(cubin.log, HasSubstr(" 0 bytes spill stores")) << size;
      EXPECT_THAT(cubin.log, Not(HasSubstr("serialized"))) << size;
    }
  }
}

}  // namespace
}  // namespace kiln
