// Threads share the signals of an FFT.

#include "ir/fft.h"

#include "targets/cpu/step_builder.h"

namespace kiln::cpu {

Task lower_fft(TaskBuilder& b, const Anchor& anchor) {
  const Value node = anchor.node;
  return [fft = *node->as<op::Fft>(), type = node->inputs[0]->type,
          from = b.read(anchor.operands[0].base), to = b.write(node)](const TaskFrame& frame) {
    constexpr int64_t kCostOfANumber = 32;
    const Extents shape = evaluate(type.shape, frame.sizes);
    if (count_of(shape) == 0) return;
    const FftPlan plan(fft, shape[1]);
    share_out(frame.team, shape[0] * shape[2], kCostOfANumber * shape[1], [&](Range own) {
      const auto transform = [&]<class T>(T) {
        plan.transform(frame.at<T>(from), frame.at<T>(to), shape[2], shape[3], own.first, own.last);
      };
      type.dtype == DType::F64 ? transform(double{}) : transform(float{});
    });
  };
}

}  // namespace kiln::cpu
