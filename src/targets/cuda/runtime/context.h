#pragma once

#include "plan/binding.h"
#include "support/lru_cache.h"
#include "targets/cuda/runtime/device.h"

namespace kiln::cuda {

/// What all the plans of a program share.
struct Resources {
  std::shared_ptr<Device> device;
  LoadedModules kernels;
  bool overlaps_launches = true, records_graphs = true;
};

/// A plan bound to sizes and addresses.
struct BoundPlan {
  const plan::Plan* plan = nullptr;
  plan::Binding binding;
  Frame frame;
  int runs = 0;
  std::unique_ptr<Recording> recording;
};

/// Addresses of buffers that live outside the arena, by their kind and position. Zero for others.
using Placement = std::function<DevicePointer(const plan::Buffer&)>;

/// A stream and an arena: all that one run at a time needs to itself.
class Context {
 public:
  explicit Context(const Resources& resources);

  const DeviceInfo& device_info() const { return resources_.device->info(); }
  Stream& stream() { return *stream_; }
  int64_t bytes() const { return arena_.bytes + stream_->workspace_bytes(); }

  /// The result holds until the next call of either. Growing the arena forgets all recordings.
  BoundPlan bind(const plan::Plan& plan, SizeValues sizes, const Placement& placement);
  /// The same for one plan and placement, remembering recent sizes.
  BoundPlan& bind_cached(const plan::Plan& plan, SizeValues sizes, const Placement& placement);

  /// Queues a whole run: as launches at first, and as one graph once its sizes recur.
  void enqueue(BoundPlan& bound);
  void enqueue_step(const BoundPlan& bound, size_t step, bool follows_kernel);

  /// Waits for the stream, and throws InputError if a kernel met a bad index.
  void finish(const BoundPlan& bound);

 private:
  void reserve(Allocation& allocation, int64_t bytes, Allocation (Device::*allocate)(int64_t));

  const Resources& resources_;
  Allocation arena_, faults_;
  std::unique_ptr<Stream> stream_;
  LruCache<Extents, BoundPlan> recent_;
};

}  // namespace kiln::cuda
