#include "targets/cuda/runtime/context.h"

#include "ir/evaluate.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"

namespace kiln::cuda {
namespace {

constexpr size_t kRememberedSizes = 64;

bool ends_in_kernel(const plan::Variant& variant) {
  return std::holds_alternative<plan::KernelCall>(variant.calls.back()) ||
         std::holds_alternative<plan::MatMulCall>(variant.calls.back());
}

}  // namespace

Context::Context(const Resources& resources)
    : resources_(resources),
      stream_(resources.device->create_stream()),
      recent_(kRememberedSizes) {}

void Context::reserve(Allocation& allocation, int64_t bytes,
                      Allocation (Device::*allocate)(int64_t)) {
  if (bytes <= allocation.bytes) return;
  stream_->synchronize();
  recent_.clear();
  allocation = {};  // First, so that the old and the new need not both fit.
  allocation = (*resources_.device.*allocate)(bytes);
}

BoundPlan Context::bind(const plan::Plan& plan, SizeValues sizes, const Placement& placement) {
  BoundPlan bound{&plan, plan::bind(plan, sizes)};
  Extents offsets = bound.binding.offsets;
  int64_t end = bound.binding.arena_bytes;
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    if (plan.buffers[i].kind == plan::Buffer::Temporary || placement(plan.buffers[i])) continue;
    offsets[i] = end;
    end = checked_add(end, round_up(bound.binding.bytes[i], plan::kAlignment));
  }
  reserve(arena_, std::max(end, plan::kAlignment), &Device::allocate);
  reserve(faults_, std::ssize(plan.faults) * static_cast<int64_t>(sizeof(FaultRecord)),
          &Device::allocate_on_host);

  bound.frame = {bound.binding.sizes, bound.binding.bytes, {}, faults_.address};
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    const DevicePointer outside = placement(plan.buffers[i]);
    bound.frame.buffers.push_back(outside ? outside : arena_.address + offsets[i]);
  }
  return bound;
}

BoundPlan& Context::bind_cached(const plan::Plan& plan, SizeValues sizes,
                                const Placement& placement) {
  return recent_.get({sizes.begin(), sizes.end()}, [&] { return bind(plan, sizes, placement); });
}

void Context::enqueue(BoundPlan& bound) {
  const auto launch_all = [&] {
    bool follows_kernel = false;
    for (size_t step = 0; step < bound.plan->steps.size(); ++step) {
      enqueue_step(bound, step, follows_kernel);
      if (const plan::Variant* variant = bound.binding.variants[step])
        follows_kernel = ends_in_kernel(*variant);
    }
  };
  if (!bound.recording && bound.runs++ > 0 && resources_.records_graphs)
    bound.recording = stream_->record(launch_all);
  bound.recording ? stream_->replay(*bound.recording) : launch_all();
}

void Context::enqueue_step(const BoundPlan& bound, size_t step, bool follows_kernel) {
  const plan::Variant* variant = bound.binding.variants[step];
  if (!variant) return;
  const Frame& frame = bound.frame;
  for (const plan::Call& call : variant->calls) {
    std::visit(Overloaded{
                   [&](const plan::KernelCall& kernel) {
                     stream_->launch(*resources_.kernels.modules[kernel.module], kernel, frame,
                                     follows_kernel && resources_.overlaps_launches);
                   },
                   [&](const plan::MatMulCall& matmul) { stream_->multiply(matmul, frame); },
                   [&](const plan::CopyCall& copy) {
                     stream_->copy(frame.buffers[copy.target], frame.buffers[copy.source],
                                   frame.bytes[copy.target]);
                   },
                   [&](const plan::ClearCall& clear) {
                     stream_->clear(frame.buffers[clear.target], frame.bytes[clear.target]);
                   },
               },
               call);
    follows_kernel = true;
  }
}

void Context::finish(const BoundPlan& bound) {
  stream_->synchronize();
  const std::span records(static_cast<FaultRecord*>(faults_.owner.get()),
                          bound.plan->faults.size());
  const auto raised = std::ranges::find_if(records, &FaultRecord::is_raised);
  if (raised == records.end()) return;
  const plan::FaultSite& site = bound.plan->faults[raised - records.begin()];
  const std::string cause = index_error(site.rule, raised->index, bound.frame(site.extent));
  std::ranges::fill(records, FaultRecord{});
  reject("{}: {}", site.origin, cause);
}

}  // namespace kiln::cuda
