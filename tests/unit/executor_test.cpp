#include "targets/cuda/runtime/executor.h"

#include <thread>

#include "emulator/fake_device.h"
#include "ir/text_form.h"
#include "unit/fixtures.h"

namespace kiln::cuda {
namespace {

/// A kernel, a matmul with a weight that is made at load, and a copy of the input.
constexpr std::string_view kGraph = R"(
    %x = input name="x" : float32[s0, 32]
    %w = constant value=... : float32[32, 32]
    %u = exp %w : float32[32, 32]
    %a = matmul %x, %u : float32[s0, 32]
    %y = tanh %a : float32[s0, 32]
    return %y, %x)";

class Executor : public testing::Test {
 protected:
  std::unique_ptr<Executable> build(const PassSet& passes = {}) const {
    return compile(parse_graph(kGraph), device, {passes});
  }

  /// Runs with that many rows, and checks the one output that the fake computes.
  static void run(const Executable& executable, int64_t rows) {
    const Tensor x = Tensor::of(DType::F32, {rows, 32},
                                std::vector<double>(rows * 32, static_cast<double>(rows)));
    const auto prepared = executable.prepare(Extents{rows});
    prepared->upload({x});
    prepared->execute();
    EXPECT_EQ(prepared->download().at(1), x);
  }

  std::shared_ptr<FakeDevice> device = std::make_shared<FakeDevice>();
};

TEST_F(Executor, ASizeBecomesAGraphWhenItRecurs) {
  const auto executable = build();
  run(*executable, 4);
  EXPECT_EQ(device->count("record"), 0);
  for (int i = 0; i < 5; ++i) run(*executable, 4);
  EXPECT_EQ(device->count("record"), 1);
  EXPECT_EQ(device->count("replay"), 5);
  EXPECT_EQ(device->count("multiply"), 2);
}

TEST_F(Executor, GraphsCanBeSwitchedOff) {
  PassSet passes;
  passes.disable("cuda_graphs");
  const auto executable = build(passes);
  for (int i = 0; i < 3; ++i) run(*executable, 4);
  EXPECT_EQ(device->count("record"), 0);
}

TEST_F(Executor, NewSizesCompileNothingAndSmallerOnesAllocateNothing) {
  const auto executable = build();
  run(*executable, 500);
  const int allocations = device->count("allocate");
  for (int64_t rows = 0; rows < 200; ++rows) run(*executable, rows);
  EXPECT_EQ(device->count("load"), 1);
  EXPECT_EQ(device->count("allocate"), allocations);
}

TEST_F(Executor, AGrownArenaDropsTheGraphsThatPointedIntoIt) {
  const auto executable = build();
  for (const int64_t rows : {4, 4, 4, 1000, 4, 4}) run(*executable, rows);
  EXPECT_EQ(device->count("record"), 2);
}

TEST_F(Executor, TheOldestGraphsAreForgotten) {
  const auto executable = build();
  for (int64_t rows = 100; rows > 0; --rows) run(*executable, rows), run(*executable, rows);
  run(*executable, 1);
  EXPECT_EQ(device->count("record"), 100);
  run(*executable, 100), run(*executable, 100);
  EXPECT_EQ(device->count("record"), 101);
}

TEST_F(Executor, ConcurrentRunsHaveTheirOwnContexts) {
  const auto executable = build();
  const int streams = device->count("create_stream");
  {
    std::vector<std::jthread> threads;
    for (int64_t rows = 1; rows <= 4; ++rows) {
      threads.emplace_back([&, rows] {
        for (int i = 0; i < 200; ++i) run(*executable, rows + i % 3 * 4);
      });
    }
  }
  EXPECT_LE(device->count("create_stream"), streams + 4);
}

TEST_F(Executor, AFailureAtAnyCallIsReportedLeaksNothingAndIsSurvived) {
  int failures = 0;
  for (bool failed = true; failed; ++failures) {
    std::unique_ptr<Executable> executable;
    device->fail_after(failures);
    try {
      executable = build();
      for (const int64_t rows : {4, 4, 4, 64}) run(*executable, rows);
      failed = false;
    } catch (const SystemError& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("the fake driver failed"));
    }
    device->fail_after(-1);
    for (const int64_t rows : executable ? Extents{4, 4, 64} : Extents()) run(*executable, rows);
    executable.reset();
    EXPECT_EQ(device->live_bytes(), 0);
  }
  EXPECT_GT(failures, 30);
}

}  // namespace
}  // namespace kiln::cuda
