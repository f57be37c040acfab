#pragma once

#include <memory>

#include "graphkiln/error.hpp"
#include "support/blob_store.h"
#include "targets/cuda/plan/calls.h"
#include "targets/cuda/plan/device_info.h"

/// What the executor asks of a GPU. Every failure throws SystemError.
namespace kiln::cuda {

using DevicePointer = uint64_t;

/// Memory that is freed with the last copy of this.
struct Allocation {
  DevicePointer address = 0;
  int64_t bytes = 0;
  std::shared_ptr<void> owner;  ///< For memory on the host, its address there.
};

using Allocator = std::function<Allocation(int64_t bytes)>;

/// A kernel writes one when it meets a bad index.
struct FaultRecord {
  int64_t is_raised, index;
};

/// What turns a plan's expressions and buffers into numbers and addresses.
struct Frame {
  Extents sizes, bytes;
  std::vector<DevicePointer> buffers;
  DevicePointer faults = 0, overflow_flag = 0;
  int64_t round = 0;

  int64_t operator()(const Dim& dim) const { return dim.evaluate(sizes); }
  DevicePointer operator()(const plan::Address& address) const {
    return buffers[address.buffer] + (*this)(address.offset);
  }
  DevicePointer operator()(OverflowFlag) const { return overflow_flag; }
  int64_t operator()(Round) const { return round; }
  DevicePointer operator()(const FaultRecords& records) const {
    return faults + records.first * sizeof(FaultRecord);
  }
};

/// Loaded kernels.
class Module {
 public:
  virtual ~Module() = default;
};

/// Work that was captured with all its addresses, to be queued again as one graph.
class Recording {
 public:
  virtual ~Recording() = default;
  virtual int launches() const = 0;
};

/// A queue of work, with the workspaces that it needs. It serves one thread at a time.
class Stream {
 public:
  virtual ~Stream() = default;

  /// Until release(), work goes to the caller's stream if one is given. It runs after all that came
  /// before the last release, wherever that went.
  virtual void acquire(std::optional<void*> callers) = 0;
  virtual void release() = 0;
  virtual void* handle() const = 0;
  /// Calls `body` with the GPU made current for this thread.
  virtual void with_device(const std::function<void()>& body) = 0;

  /// These two are done with the host's memory when they return.
  virtual void upload(DevicePointer to, std::string_view bytes) = 0;
  virtual void download(char* to, DevicePointer from, int64_t bytes) = 0;

  virtual void copy(DevicePointer to, DevicePointer from, int64_t bytes) = 0;
  virtual void copy_rows(DevicePointer to, int64_t to_pitch, DevicePointer from, int64_t from_pitch,
                         int64_t bytes, int64_t count) = 0;
  virtual void clear(DevicePointer to, int64_t bytes) = 0;
  /// If `overlaps`, it is a programmatic dependent launch (PDL): the kernel may start before the
  /// last one has ended.
  virtual void launch(const Module& module, const KernelCall& call, const Frame& frame,
                      bool overlaps) = 0;
  virtual void multiply(const GemmCall& call, const Frame& frame) = 0;
  virtual void convolve(const ConvolutionCall& call, const Frame& frame) = 0;

  /// Gives a profiler, if one listens, a name for what is queued while the result lives.
  virtual std::shared_ptr<void> label(const std::string& /*name*/) { return nullptr; }

  /// Captures what `enqueue` queues, without running it.
  virtual std::unique_ptr<Recording> record(const std::function<void()>& enqueue) = 0;
  /// While recording: numbers the work so far, from zero, and lets the next wait for only the work
  /// with certain numbers.
  virtual void note_end() = 0;
  virtual void wait_for_only(std::span<const int> ends) = 0;
  /// Gives new arguments, from the next replay on, to the launch() with this number in a recording.
  virtual void patch(Recording& recording, int launch, const Module& module, const KernelCall& call,
                     const Frame& frame) = 0;
  virtual void replay(const Recording& recording) = 0;

  /// Notes the time at which the work before it ends.
  virtual void mark(int number) = 0;
  virtual void await_mark(int number) = 0;
  virtual double milliseconds_between(int first_mark, int second_mark) = 0;

  virtual void synchronize() = 0;
};

struct LoadedModules {
  std::vector<std::unique_ptr<Module>> modules;
  int compiled = 0;  ///< Those that were neither in the store nor in the cache.
};

class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  /// Without that, it can only compile kernels into a store.
  virtual bool is_present() const { return true; }
  /// Refuses a forked child, and a caller's stream that is being captured. To be called before a
  /// run touches anything, so that the caller's capture stays valid.
  virtual void require_usable(std::optional<void*> /*callers_stream*/) const {}
  /// Takes what it can from `store`, and adds the rest to it.
  virtual LoadedModules load(const Modules& sources, BlobStore& store) = 0;
  virtual Allocation allocate(int64_t bytes) = 0;
  virtual int64_t free_bytes() const = 0;
  /// Zeros on the host that kernels can write.
  virtual Allocation allocate_on_host(int64_t bytes) = 0;
  virtual std::unique_ptr<Stream> create_stream(Allocator for_workspaces) = 0;
};

/// There is no driver, or it sees no GPU. Unlike a GPU that is there but unusable, that is
/// ordinary.
class NoGpu : public graphkiln::SystemError {
 public:
  using graphkiln::SystemError::SystemError;
};

/// A visible GPU. If it is not usable, the SystemError says what is missing. If there is none but
/// GRAPHKILN_GPU_ARCH names an architecture, the result is a device that is not present.
std::shared_ptr<Device> open_device(int number = 0);

/// One line for each library: its version and path, or why it was not found.
std::vector<std::string> describe_libraries();

}  // namespace kiln::cuda
