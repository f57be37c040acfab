#pragma once

#include <map>
#include <mutex>

#include "targets/cuda/runtime/device.h"

namespace kiln::cuda {

/// A driver that needs no GPU. Its memory is the host's, and its kernels do nothing. Like a real
/// one, it bakes addresses into recordings; unlike one, it throws when it meets a stale address.
class FakeDevice : public Device {
 public:
  explicit FakeDevice(DeviceInfo info = {"Fake GPU"}) : info_(std::move(info)) {}

  const DeviceInfo& info() const override { return info_; }
  LoadedModules load(const Modules& sources, BlobStore& store) override;
  Allocation allocate(int64_t bytes) override;
  int64_t free_bytes() const override { return int64_t{4} << 30; }
  Allocation allocate_on_host(int64_t bytes) override;
  std::unique_ptr<Stream> create_stream(Allocator for_workspaces) override;

  virtual void run_kernel(const Module&, const KernelCall&, const Frame&) {}
  virtual void run_matmul(const GemmCall&, const Frame&) {}
  virtual void run_convolution(const ConvolutionCall&, const Frame&) {}

  /// Counts a call by name, and throws if it is the one that is to fail.
  void note(const std::string& call);
  int count(const std::string& call);
  /// Makes the call fail that comes after this many others.
  void fail_after(int calls) { calls_until_failure_ = calls; }

  /// The allocation that holds these bytes, by its serial number. Throws if none does.
  int owner_of(DevicePointer address, int64_t bytes);
  int64_t live_bytes();

 private:
  struct Block {
    int64_t bytes;
    int serial;
  };

  DeviceInfo info_;
  std::mutex mutex_;
  std::map<DevicePointer, Block> blocks_;
  std::map<std::string, int> counts_;
  int calls_until_failure_ = -1, next_serial_ = 0;
};

template <class T = char>
T* on_host(DevicePointer address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Exactly this many bytes, aligned as a GPU's are, and set to a pattern that is NaN in any float.
std::shared_ptr<void> allocate_exactly(int64_t bytes);

}  // namespace kiln::cuda
