#include <climits>

#include "support/algorithm.h"
#include "support/error.h"
#include "targets/cuda/driver/blas.h"
#include "targets/cuda/driver/handles.h"

namespace kiln::cuda {
namespace {

using driver::api, driver::check;

driver::TensorMap encode(const plan::TensorMap& map, const Frame& frame) {
  const auto extents = mapped(map.extents, [&](const Dim& dim) -> uint64_t { return frame(dim); });
  const auto strides = mapped(map.strides, [&](const Dim& dim) -> uint64_t { return frame(dim); });
  const std::array<uint32_t, 4> box = {static_cast<uint32_t>(map.box[0]),
                                       static_cast<uint32_t>(map.box[1]), 1, 1},
                                steps = {1, 1, 1, 1};
  driver::TensorMap encoded{};
  check(api().cuTensorMapEncodeTiled(&encoded,
                                     map.dtype == DType::F32   ? driver::kTensorMapFloat32
                                     : map.dtype == DType::F16 ? driver::kTensorMapFloat16
                                                               : driver::kTensorMapBFloat16,
                                     4, frame(map.address), extents.data(), strides.data(),
                                     box.data(), steps.data(), 0, driver::kSwizzle128,
                                     driver::kL2Promotion128, 0),
        "describe a tensor to the copy engine");
  return encoded;
}

struct DriverRecording final : Recording {
  std::shared_ptr<driver::OpaqueGraphExec> handle;
  size_t nodes = 0;

  int launches() const override { return static_cast<int>(nodes); }
};

class DriverStream final : public Stream {
 public:
  DriverStream(Device& device, driver::Context context) : device_(device), context_(context) {
    call("create a stream", api().cuStreamCreate, &stream_, driver::kStreamNonBlocking);
    owner_ = own(context, stream_, api().cuStreamDestroy_v2);
  }

  DriverStream(const DriverStream&) = delete;
  DriverStream& operator=(const DriverStream&) = delete;

  ~DriverStream() override {
    const Current current(context_);
    api().cuStreamSynchronize(stream_);
    blas_.reset();
  }

  // From memory that is not pinned, the driver has taken its copy by the time it returns.
  void upload(DevicePointer to, std::string_view bytes) override {
    if (!bytes.empty())
      call("copy to the GPU", api().cuMemcpyHtoDAsync_v2, to, bytes.data(), bytes.size(), stream_);
  }

  void download(char* to, DevicePointer from, int64_t bytes) override {
    if (bytes > 0) call("copy from the GPU", api().cuMemcpyDtoHAsync_v2, to, from, bytes, stream_);
    synchronize();
  }

  void copy(DevicePointer to, DevicePointer from, int64_t bytes) override {
    call("copy on the GPU", api().cuMemcpyDtoDAsync_v2, to, from, bytes, stream_);
  }

  void clear(DevicePointer to, int64_t bytes) override {
    call("clear GPU memory", api().cuMemsetD8Async, to, 0, bytes, stream_);
  }

  void launch(const Module& module, const plan::KernelCall& kernel, const Frame& frame,
              bool overlaps) override {
    const Current current(context_);
    driver::Function function = nullptr;
    check(
        api().cuModuleGetFunction(&function, dynamic_cast<const DriverModule&>(module).handle.get(),
                                  kernel.entry.c_str()),
        "load a kernel");
    if (kernel.shared_bytes > 0)
      check(api().cuFuncSetAttribute(function, driver::kMaxDynamicSharedBytes, kernel.shared_bytes),
            "reserve shared memory");

    // Each argument has a slot that is fit for the largest kind.
    auto slots = mapped(kernel.arguments, [&](const plan::Argument& argument) {
      return std::visit(Overloaded{[&](const plan::TensorMap& map) { return encode(map, frame); },
                                   [&](const auto& word) {
                                     return driver::TensorMap{{static_cast<uint64_t>(frame(word))}};
                                   }},
                        argument);
    });
    std::vector<void*> arguments;
    arguments.reserve(slots.size());
    for (driver::TensorMap& slot : slots) arguments.push_back(&slot);

    const int64_t blocks = frame(kernel.blocks);
    if (blocks > INT_MAX)
      fail("{} would need {} blocks, more than a launch can have", kernel.entry, blocks);
    const driver::LaunchAttribute overlap{driver::kProgrammaticStreamSerialization, {1}};
    const driver::LaunchConfig config{{static_cast<unsigned>(blocks), 1, 1},
                                      {static_cast<unsigned>(kernel.threads), 1, 1},
                                      static_cast<unsigned>(kernel.shared_bytes),
                                      stream_,
                                      &overlap,
                                      overlaps ? 1U : 0U};
    check(api().cuLaunchKernelEx(&config, function, arguments.data(), nullptr),
          "launch " + kernel.entry);
  }

  void multiply(const plan::MatMulCall& matmul, const Frame& frame) override {
    const Current current(context_);
    if (!blas_) blas_ = std::make_unique<Blas>(device_, stream_);
    blas_->multiply(matmul, frame);
  }

  std::unique_ptr<Recording> record(const std::function<void()>& enqueue) override {
    call("begin a graph", api().cuStreamBeginCapture_v2, stream_, driver::kCaptureThreadLocal);
    is_recording_ = true;
    try {
      enqueue();
    } catch (...) {
      end_capture();
      throw;
    }
    const auto graph = end_capture();
    if (!graph) fail("cannot capture a CUDA graph");
    auto recording = std::make_unique<DriverRecording>();
    driver::GraphExec executable = nullptr;
    call("inspect a graph", api().cuGraphGetNodes, graph.get(), nullptr, &recording->nodes);
    call("instantiate a graph", api().cuGraphInstantiateWithFlags, &executable, graph.get(), 0);
    recording->handle = own(context_, executable, api().cuGraphExecDestroy);
    return recording;
  }

  void replay(const Recording& recording) override {
    call("launch a graph", api().cuGraphLaunch,
         dynamic_cast<const DriverRecording&>(recording).handle.get(), stream_);
  }

  void mark(int number) override {
    while (std::ssize(events_) <= number) {
      driver::Event event = nullptr;
      call("create an event", api().cuEventCreate, &event, 0);
      events_.push_back(own(context_, event, api().cuEventDestroy_v2));
    }
    call("record an event", api().cuEventRecordWithFlags, events_[number].get(), stream_,
         is_recording_ ? driver::kEventRecordExternal : 0);
  }

  double milliseconds_between(int first_mark, int second_mark) override {
    float milliseconds = 0;
    call("read the GPU's clock", api().cuEventElapsedTime_v2, &milliseconds,
         events_[first_mark].get(), events_[second_mark].get());
    return milliseconds;
  }

  void synchronize() override {
    call("finish the work on the GPU", api().cuStreamSynchronize, stream_);
  }
  int64_t workspace_bytes() const override { return blas_ ? blas_->workspace_bytes() : 0; }

 private:
  template <class... Parameters>
  void call(std::string_view action, driver::Result (*function)(Parameters...),
            std::type_identity_t<Parameters>... arguments) const {
    const Current current(context_);
    check(function(arguments...), action);
  }

  /// Null if the capture failed.
  std::shared_ptr<driver::OpaqueGraph> end_capture() {
    const Current current(context_);
    is_recording_ = false;
    driver::Graph graph = nullptr;
    return api().cuStreamEndCapture(stream_, &graph) == 0
               ? own(context_, graph, api().cuGraphDestroy)
               : nullptr;
  }

  Device& device_;
  driver::Context context_;
  driver::Stream stream_ = nullptr;
  std::shared_ptr<driver::OpaqueStream> owner_;
  std::vector<std::shared_ptr<driver::OpaqueEvent>> events_;
  std::unique_ptr<Blas> blas_;
  bool is_recording_ = false;
};

}  // namespace

std::unique_ptr<Stream> create_driver_stream(Device& device, driver::Context context) {
  return std::make_unique<DriverStream>(device, context);
}

}  // namespace kiln::cuda
