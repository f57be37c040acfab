#include "generate/page_pool.h"
#include "generate/sizes.h"
#include "generate/step.h"
#include "model/onnx_reader.h"
#include "unit/fixtures.h"

namespace kiln::generate {
namespace {

class Generating : public testing::TestWithParam<const char*> {
 protected:
  const CompileOptions options{Target::Gpu, Precision::Fp16};
  const DecoderStep step{
      Decoder(onnx::read_model(Path(CASES_FOLDER) / "models" / GetParam() / "model.onnx"), options),
      options};
};

TEST_P(Generating, NoStepCopiesTheCache) {
  EXPECT_FALSE(step.gathers_cache);
  for (const plan::Buffer& buffer : cuda::lower(step.graph, {.capability = 90}, {}).plan.buffers) {
    if (buffer.kind != plan::Buffer::Temporary || !buffer.type || !is_float(buffer.type->dtype))
      continue;
    EXPECT_FALSE(buffer.bytes.mentions(symbol(kCacheWindow)) ||
                 buffer.bytes.mentions(symbol(kPoolPages)))
        << buffer.type->to_string();
  }
}

TEST_P(Generating, ALayerTakesFiveLaunches) {
  const cuda::LaunchPlan plan = cuda::lower(step.graph, {.capability = 90}, {}).plan;
  Extents sizes(kFirstOther, 1);
  sizes[kCacheWindow] = 63;
  sizes[kWords] = 64;
  const cuda::LaunchBinding binding = cuda::bind_launches(plan, sizes);
  std::vector<size_t> launches_since_attention;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (plan.steps[i].name.starts_with("attention")) launches_since_attention.push_back(0);
    if (binding.variants[i] && !launches_since_attention.empty())
      launches_since_attention.back() += binding.variants[i]->calls.size();
  }
  EXPECT_EQ(launches_since_attention.at(0), 5);
}

TEST_P(Generating, TheCausalMaskIsNotComputed) {
  for (const Value node : step.graph.nodes()) EXPECT_THAT(terms_of(node), testing::IsEmpty());
}

TEST_P(Generating, OnlyTheSampledTokensHaveLogits) {
  Value last = nullptr;
  for (const Value node : step.graph.nodes()) last = node->is<op::MatMul>() ? node : last;
  ASSERT_TRUE(last);
  EXPECT_EQ(last->type.count(), symbol(kSampled) * step.vocabulary);
}

INSTANTIATE_TEST_SUITE_P(Exports, Generating,
                         testing::Values("gpt2_past_dynamo", "gpt2_past_legacy",
                                         "llama_past_dynamo", "llama_past_opset23"));

TEST(PagePools, APrefixOutlivesItsHoldersUntilItIsTheOldest) {
  std::array<int64_t, kPageTokens> ones{}, twos{};
  ones.fill(1);
  twos.fill(2);
  PagePool pool;
  pool.grow_to(3);
  PagePool::Prefix written = PagePool::kEmptyPrefix;
  const int32_t first = pool.take(), second = pool.take();
  pool.publish(first, written, ones);
  pool.publish(second, written, twos);
  pool.release(second);
  pool.release(first);
  EXPECT_EQ(pool.held(), 0);

  PagePool::Prefix found = PagePool::kEmptyPrefix;
  EXPECT_EQ(pool.find(found, twos), std::nullopt);  // Those tokens came after others.
  EXPECT_EQ(pool.find(found, ones), first);
  const PagePool::Prefix after_ones = found;
  EXPECT_EQ(pool.find(found, twos), second);
  EXPECT_EQ(pool.take(), second);
  found = after_ones;
  EXPECT_EQ(pool.find(found, twos), std::nullopt);
}

}  // namespace
}  // namespace kiln::generate
