// Linked into a driver, this spoils what certain kernels write, for tests of the tools that must
// find them. GRAPHKILN_FAULTY_NODE describes one of their ONNX nodes, or GRAPHKILN_FAULTY_KERNEL
// is their name. With GRAPHKILN_FAULTY_SHARE, each element is only that much too large. With
// GRAPHKILN_FAULTY_RACE, the fault hides from any other watcher, as a race would.

#include <cstdlib>

#include "plan/watching.h"
#include "program/program.h"
#include "support/algorithm.h"
#include "tools/comparison.h"

namespace kiln {
namespace {

const char *const kNode = std::getenv("GRAPHKILN_FAULTY_NODE"),
                  *const kKernel = std::getenv("GRAPHKILN_FAULTY_KERNEL"),
                  *const kShare = std::getenv("GRAPHKILN_FAULTY_SHARE");

Tensor spoilt(const Tensor& tensor) {
  std::vector<double> values = tensor.values<double>();
  const double jump = 1 + root_mean_square(tensor), share = kShare ? std::stod(kShare) : 0;
  for (size_t i = 0; i < values.size(); ++i)
    values[i] += kShare ? share * values[i] : i % 7 == 0 ? jump : 0;
  return Tensor::of(tensor.dtype(), tensor.shape(), values);
}

void spoil(Session& session, const plan::FinishedStep& finished) {
  const plan::Step& step = finished.step;
  if (!(kNode && contains(step.origins, kNode)) && !(kKernel && step.name == kKernel)) return;
  if (std::getenv("GRAPHKILN_FAULTY_RACE") && session.watchers.size() > 1) return;
  for (const int buffer : step.writes) {
    const Tensor result = finished.result(buffer);
    if (is_float(result.dtype())) session.copy(result, spoilt(session.on_host(result)));
  }
}

[[gnu::constructor]] void plant() {
  if (std::getenv("GRAPHKILN_FAULTY_NODE") || std::getenv("GRAPHKILN_FAULTY_KERNEL"))
    planted_fault = spoil;
}

}  // namespace
}  // namespace kiln
