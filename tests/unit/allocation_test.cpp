// Sanitizers have an operator new of their own.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

#include <cstdlib>

#include "support/algorithm.h"
#include "targets/cpu/backend.h"
#include "unit/fixtures.h"

namespace {
thread_local int64_t allocations = 0;
}

void* operator new(size_t bytes) {
  ++allocations;
  void* data = std::malloc(std::max<size_t>(bytes, 1));
  return data ? data : throw std::bad_alloc();
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t) noexcept { std::free(data); }

namespace kiln {
namespace {

TEST(Cpu, AGraphAllocatesNothingAtASizeThatItHasSeen) {
  for (const char* name : {"bert_dynamo", "gpt2_dynamo", "mobilenetv2_dynamo", "lstm_legacy"}) {
    const Graph graph = optimise(import_case(name), {});
    const Extents sizes = sizes_of_case(name);
    const auto zeros = [&](Value x) {
      const Extents shape = evaluate(x->shape(), sizes);
      return Tensor::of(x->dtype(), shape, Extents(count_of(shape)));
    };
    const std::vector<Tensor> inputs = mapped(graph.inputs, zeros),
                              outputs = mapped(graph.outputs, zeros);
    const auto backend = cpu::make_backend({}, 1, {});
    const auto executable = backend->compile(graph);
    const auto session = backend->open({});
    const auto allocations_of_a_run = [&] {
      const int64_t before = allocations;
      session->run(executable, sizes, inputs, outputs);
      return allocations - before;
    };
    EXPECT_GT(allocations_of_a_run(), 0);
    EXPECT_EQ(allocations_of_a_run(), 0) << name;
  }
}

}  // namespace
}  // namespace kiln

#endif
