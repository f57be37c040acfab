// Plans for the cards that have no wgmma, and for machines that have no cuBLASLt.

#include <cstdlib>
#include <random>

#include "emulator/fake_device.h"
#include "generate/step.h"
#include "ir/text_form.h"
#include "model/onnx_reader.h"
#include "support/algorithm.h"
#include "targets/cuda/runtime/backend.h"
#include "unit/fixtures.h"

namespace kiln {
namespace {

std::optional<int> requested(const char* name, int present) {
  setenv("GRAPHKILN_GPU_ARCH", name, 1);
  const std::shared_ptr<void> unset(nullptr, [](void*) { unsetenv("GRAPHKILN_GPU_ARCH"); });
  return cuda::requested_capability(present);
}

TEST(Architectures, ACardStandsInForThoseWhoseFeaturesItHas) {
  EXPECT_EQ(requested("", 90), std::nullopt);
  EXPECT_EQ(requested("sm_75", 90), 75);
  EXPECT_EQ(requested("sm_90a", 90), 90);
  EXPECT_EQ(requested("sm_120", 90), 120);
  EXPECT_EQ(requested("sm_86", 80), 86);
  // It has too little shared memory for the first, and no wgmma for the second.
  EXPECT_THAT([] { requested("sm_80", 89); },
              throws_with<InputError>("sm_89 GPU cannot run; the choices are sm_75, sm_86, sm_89"));
  EXPECT_THAT([] { requested("sm_90", 100); }, throws_with<InputError>("cannot run"));
}

bool calls_cublas(const cuda::LaunchPlan& plan) {
  return std::ranges::any_of(plan.variants, [](const cuda::Variants& variants) {
    return std::ranges::any_of(variants, [](const cuda::Variant& variant) {
      return std::ranges::any_of(variant.calls, [](const cuda::Call& call) {
        return std::holds_alternative<cuda::GemmCall>(call);
      });
    });
  });
}

TEST(Architectures, NoModelNeedsALibrary) {
  for (const char* name : {"bert_dynamo", "gpt2_past_dynamo", "resnet_legacy"}) {
    const Graph graph = optimise(import_case(name), {});
    for (const int capability : {75, 90}) {
      EXPECT_TRUE(calls_cublas(cuda::lower(graph, {.capability = capability}, {}).plan));
      EXPECT_FALSE(calls_cublas(
          cuda::lower(graph, {.capability = capability, .has_cublas = false}, {}).plan));
    }
  }
}

TEST(Architectures, ALibraryIsNotLoadedForAGraphThatCannotUseIt) {
  const cuda::Installed fails([]() -> bool { throw std::logic_error("it was loaded"); });
  const Graph graph = optimise(import_case("bert_dynamo"), {});
  EXPECT_NO_THROW(cuda::lower(graph, {.has_cudnn = fails}, {}));
  EXPECT_THROW(cuda::lower(graph, {.has_cublas = fails}, {}), std::logic_error);
}

TEST(Architectures, TransformersAreFusedAsOnHopper) {
  const CompileOptions options{Target::Gpu, Precision::Fp16};
  const generate::Decoder decoder(
      onnx::read_model(CASES_FOLDER "/models/llama_past_dynamo/model.onnx"), options);
  const generate::DecoderStep step(decoder, options);
  const Graph bert = optimise(import_case("bert_dynamo"), {}, DType::F16);
  for (const Graph* graph : {&bert, &step.graph}) {
    const auto steps_on = [&](int capability) {
      return step_names(
          cuda::lower(*graph, {.capability = capability, .has_cublas = false}, {}).plan);
    };
    EXPECT_EQ(steps_on(86), steps_on(90));
  }
}

TEST(Architectures, ThePrefetchOfTheNextWeightsFitsInL2) {
  const Graph graph = optimise(parse_graph(R"(
      %x = input name="x" : float16[1, 4096]
      %v = constant value=... : float16[4096, 2048]
      %w = constant value=... : float16[2048, 4096]
      %h = matmul %x, %v : float16[1, 2048]
      %y = matmul %h, %w : float16[1, 4096]
      return %y)"),
                               {});
  for (const auto& [capacity, prefetched] : {std::pair(4 << 20, 1 << 20), {40 << 20, 8 << 20}}) {
    const cuda::LaunchPlan plan =
        cuda::lower(graph, {.capability = 86, .l2_capacity = capacity}, {.matmul = "rows"}).plan;
    const cuda::Variant& gemv = plan.variants.front().front();
    EXPECT_THAT(gemv.name, testing::StartsWith("gemv"));
    EXPECT_THAT(std::get<cuda::KernelCall>(gemv.calls.at(0)).arguments,
                testing::Contains(testing::VariantWith<Dim>(Dim(prefetched))));
  }
}

class Calibrating : public testing::Test {
 protected:
  /// Whether a GEMM with an epilogue is planned with our kernel.
  bool uses_our_gemm(BlobStore& store, const cuda::LoweringOptions& options = {}) {
    const Graph graph = parse_graph(R"(
        %x = input name="x" : float16[512, 64]
        %w = input name="w" : float16[64, 64]
        %sums = matmul %x, %w : float16[512, 64]
        %y = gelu %sums : float16[512, 64]
        return %y)");
    const auto backend = cuda::make_backend(device, options, Budget(INT64_MAX), store);
    return std::ranges::any_of(backend->compile(graph)->sources(), [](const std::string& source) {
      return source.find("mma_gemm") != std::string::npos;
    });
  }

  // The disk cache has no entry for a new name.
  std::shared_ptr<cuda::FakeDevice> device = std::make_shared<cuda::FakeDevice>(cuda::DeviceInfo{
      .name = std::to_string(std::random_device()()), .capability = 86, .can_calibrate = true});
};

TEST_F(Calibrating, HappensOnceForEachCard) {
  BlobStore first, second, invariant;
  EXPECT_TRUE(uses_our_gemm(invariant, {.batch_invariant = true}));
  EXPECT_EQ(device->count("multiply"), 0);
  uses_our_gemm(first);
  const int calls = device->count("multiply");
  EXPECT_GT(calls, 0);
  uses_our_gemm(second);
  EXPECT_EQ(device->count("multiply"), calls);
  EXPECT_EQ(first.find("calibration-sm_86-132").value().view,
            second.find("calibration-sm_86-132").value().view);
}

TEST_F(Calibrating, ASavedProgramKeepsItsOwn) {
  for (const auto& [entry, is_ours] :
       {std::pair("100 110", true), {"100 400", false}, {"fixed", true}}) {
    BlobStore saved(BlobStore::Blobs{{"calibration-sm_86-132", Bytes::of(entry)}});
    EXPECT_EQ(uses_our_gemm(saved), is_ours) << entry;
  }
  EXPECT_EQ(device->count("multiply"), 0);
}

}  // namespace
}  // namespace kiln
