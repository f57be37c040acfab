#include <climits>
#include <utility>

#include "support/algorithm.h"
#include "support/error.h"
#include "targets/cuda/driver/blas.h"
#include "targets/cuda/driver/dnn.h"
#include "targets/cuda/driver/handles.h"
#include "targets/cuda/libraries/nvtx.h"

namespace kiln::cuda {
namespace {

using driver::api, driver::check;

driver::EncodedTensorMap encode(const TensorMap& map, const Frame& frame) {
  const auto extents = mapped(map.extents, [&](const Dim& dim) -> uint64_t { return frame(dim); });
  const auto strides = mapped(map.strides, [&](const Dim& dim) -> uint64_t { return frame(dim); });
  const int type = map.rounds_to_tf32        ? driver::kTensorMapTFloat32
                   : size_of(map.dtype) == 1 ? driver::kTensorMapBytes
                   : map.dtype == DType::F32 ? driver::kTensorMapFloat32
                   : map.dtype == DType::F16 ? driver::kTensorMapFloat16
                                             : driver::kTensorMapBFloat16;
  const std::array<uint32_t, 4> box = {static_cast<uint32_t>(map.box[0]),
                                       static_cast<uint32_t>(map.box[1]), 1, 1};
  const auto rank = static_cast<uint32_t>(extents.size());
  std::array<uint32_t, 5> steps = {1, 1, 1, 1, 1};
  driver::EncodedTensorMap encoded{};
  if (map.windows.empty()) {
    check(api().cuTensorMapEncodeTiled(&encoded, type, rank, frame(map.address), extents.data(),
                                       strides.data(), box.data(), steps.data(), 0,
                                       map.is_swizzled ? driver::kSwizzle128 : 0,
                                       driver::kL2Promotion128, 0),
          "describe a tensor to the TMA");
    return encoded;
  }
  std::array<int, 3> first{}, last{};
  for (size_t i = 0; i < map.windows.size(); ++i) {
    const TensorMap::Starts& starts = map.windows[i];
    steps[1 + i] = starts.stride;
    first[i] = static_cast<int>(frame(starts.first));
    last[i] = static_cast<int>(frame(starts.last(map.extents[1 + i])));
  }
  check(api().cuTensorMapEncodeIm2col(&encoded, type, rank, frame(map.address), extents.data(),
                                      strides.data(), first.data(), last.data(), box[0], box[1],
                                      steps.data(), 0, driver::kSwizzle128, driver::kL2Promotion128,
                                      0),
        "describe an image to the TMA");
  return encoded;
}

/// A kernel's arguments and sizes as the driver takes them.
struct Launch {
  Launch(const Module& module, const KernelCall& call, const Frame& frame)
      : slots(mapped(call.arguments, [&](const Argument& argument) {
          return std::visit(
              Overloaded{[&](const TensorMap& map) { return encode(map, frame); },
                         [&](const auto& word) {
                           return driver::EncodedTensorMap{{static_cast<uint64_t>(frame(word))}};
                         }},
              argument);
        })) {
    const int64_t blocks = frame(call.blocks);
    if (blocks > INT_MAX)
      fail("{} would need {} blocks, more than a launch can have", call.entry, blocks);
    arguments.reserve(slots.size());
    for (driver::EncodedTensorMap& slot : slots) arguments.push_back(&slot);
    node = {dynamic_cast<const DriverModule&>(module).function(call),
            {static_cast<unsigned>(blocks), 1, 1},
            {static_cast<unsigned>(call.threads), 1, 1},
            static_cast<unsigned>(call.shared_bytes),
            arguments.data()};
  }

  std::vector<driver::EncodedTensorMap> slots;  ///< Each is fit for the largest kind of argument.
  std::vector<void*> arguments;
  driver::KernelNodeParams node{};
};

struct DriverRecording final : Recording {
  std::shared_ptr<driver::OpaqueGraph> graph;  ///< Its nodes name those of `handle`.
  std::shared_ptr<driver::OpaqueGraphExec> handle;
  std::vector<driver::GraphNode> kernels;
  std::vector<std::vector<driver::GraphNode>> ends;
  size_t nodes = 0;

  int launches() const override { return static_cast<int>(nodes); }
};

class DriverStream final : public Stream {
 public:
  DriverStream(driver::Context context, Allocator for_workspaces)
      : allocate_(std::move(for_workspaces)), context_(context) {
    call("create a stream", api().cuStreamCreate, &stream_, driver::kStreamNonBlocking);
    own_ = own(context, stream_, api().cuStreamDestroy_v2);
    released_ = create_event(driver::kEventDisableTiming);
  }

  DriverStream(const DriverStream&) = delete;
  DriverStream& operator=(const DriverStream&) = delete;

  ~DriverStream() override {
    const Current current(context_);
    api().cuStreamSynchronize(stream_);
    api().cuEventSynchronize(released_.get());
    blas_.reset();
    dnn_.reset();
  }

  void acquire(std::optional<void*> callers) override {
    stream_ = static_cast<driver::Stream>(callers.value_or(own_.get()));
    if (was_lent_) call("order two streams", api().cuStreamWaitEvent, stream_, released_.get(), 0);
    if (callers && !std::exchange(was_lent_, true))
      call("finish the work on the GPU", api().cuStreamSynchronize, own_.get());
  }

  // The caller's stream may be gone by the time that this one is next used.
  void release() override {
    if (was_lent_)
      call("record an event", api().cuEventRecordWithFlags, released_.get(), stream_, 0);
    stream_ = own_.get();
  }

  void* handle() const override { return stream_; }

  void with_device(const std::function<void()>& body) override {
    const Current current(context_);
    body();
  }

  // From memory that is not pinned, the driver has taken its copy by the time it returns. From any
  // other it has not, and nothing else waits for a caller's stream.
  void upload(DevicePointer to, std::string_view bytes) override {
    if (bytes.empty()) return;
    call("copy to the GPU", api().cuMemcpyHtoDAsync_v2, to, bytes.data(), bytes.size(), stream_);
    if (stream_ != own_.get() && is_pinned(bytes.data())) synchronize();
  }

  void download(char* to, DevicePointer from, int64_t bytes) override {
    if (bytes > 0) call("copy from the GPU", api().cuMemcpyDtoHAsync_v2, to, from, bytes, stream_);
    synchronize();
  }

  void copy(DevicePointer to, DevicePointer from, int64_t bytes) override {
    call("copy on the GPU", api().cuMemcpyDtoDAsync_v2, to, from, bytes, stream_);
  }

  void copy_rows(DevicePointer to, int64_t to_pitch, DevicePointer from, int64_t from_pitch,
                 int64_t bytes, int64_t count) override {
    const auto side = [](DevicePointer address, size_t pitch) {
      return driver::Memcpy2D::Side{
          .memory_type = driver::kMemoryTypeDevice, .device = address, .pitch = pitch};
    };
    const driver::Memcpy2D rows{side(from, from_pitch), side(to, to_pitch),
                                static_cast<size_t>(bytes), static_cast<size_t>(count)};
    const Current current(context_);
    const driver::Result result = std::max(to_pitch, from_pitch) > INT_MAX
                                      ? driver::kInvalidValue
                                      : api().cuMemcpy2DAsync_v2(&rows, stream_);
    if (result != driver::kInvalidValue) return check(result, "copy on the GPU");
    // The driver may refuse any pitch that it has not chosen itself.
    for (int64_t row = 0; row < count; ++row)
      copy(to + row * to_pitch, from + row * from_pitch, bytes);
  }

  void clear(DevicePointer to, int64_t bytes) override {
    call("clear GPU memory", api().cuMemsetD8Async, to, 0, bytes, stream_);
  }

  void launch(const Module& module, const KernelCall& kernel, const Frame& frame,
              bool overlaps) override {
    const Current current(context_);
    const Launch launch(module, kernel, frame);
    const driver::KernelNodeParams& node = launch.node;
    const driver::LaunchAttribute overlap{driver::kProgrammaticStreamSerialization, {1}};
    const driver::LaunchConfig config{node.grid, node.block, node.shared_bytes,
                                      stream_,   &overlap,   overlaps ? 1U : 0U};
    check(api().cuLaunchKernelEx(&config, node.function, node.arguments, nullptr),
          "launch " + kernel.entry);
    if (recording_) recording_->kernels.push_back(last_recorded_nodes().at(0));
  }

  void multiply(const GemmCall& matmul, const Frame& frame) override {
    const Current current(context_);
    if (!blas_) blas_ = std::make_unique<Blas>(allocate_);
    blas_->multiply(matmul, frame, stream_);
  }

  void convolve(const ConvolutionCall& convolution, const Frame& frame) override {
    const Current current(context_);
    if (!dnn_) dnn_ = std::make_unique<Dnn>(allocate_);
    dnn_->convolve(convolution, frame, stream_);
  }

  std::shared_ptr<void> label(const std::string& name) override { return open_nvtx_range(name); }

  // On the own stream, as the default one cannot be captured.
  std::unique_ptr<Recording> record(const std::function<void()>& enqueue) override {
    auto recording = std::make_unique<DriverRecording>();
    call("begin a graph", api().cuStreamBeginCapture_v2, own_.get(), driver::kCaptureThreadLocal);
    driver::Stream outer = std::exchange(stream_, own_.get());
    recording_ = recording.get();
    try {
      enqueue();
    } catch (...) {
      end_capture(outer);
      throw;
    }
    recording->graph = end_capture(outer);
    driver::Graph graph = recording->graph.get();
    if (!graph) fail("cannot capture a CUDA graph");
    driver::GraphExec executable = nullptr;
    call("inspect a graph", api().cuGraphGetNodes, graph, nullptr, &recording->nodes);
    call("instantiate a graph", api().cuGraphInstantiateWithFlags, &executable, graph, 0);
    recording->handle = own(context_, executable, api().cuGraphExecDestroy);
    return recording;
  }

  void note_end() override { recording_->ends.push_back(last_recorded_nodes()); }

  void wait_for_only(std::span<const int> ends) override {
    std::vector<driver::GraphNode> nodes;
    for (const int end : ends) nodes = joined(std::move(nodes), recording_->ends[end]);
    call("branch in a graph", api().cuStreamUpdateCaptureDependencies_v2, stream_, nodes.data(),
         nullptr, nodes.size(), driver::kSetCaptureDependencies);
  }

  void patch(Recording& recording, int number, const Module& module, const KernelCall& kernel,
             const Frame& frame) override {
    const Current current(context_);
    const auto& graph = dynamic_cast<DriverRecording&>(recording);
    const Launch launch(module, kernel, frame);
    check(api().cuGraphExecKernelNodeSetParams_v2(graph.handle.get(), graph.kernels[number],
                                                  &launch.node),
          "patch a graph");
  }

  void replay(const Recording& recording) override {
    call("launch a graph", api().cuGraphLaunch,
         dynamic_cast<const DriverRecording&>(recording).handle.get(), stream_);
  }

  void mark(int number) override {
    while (std::ssize(events_) <= number) events_.push_back(create_event(0));
    call("record an event", api().cuEventRecordWithFlags, events_[number].get(), stream_,
         recording_ ? driver::kEventRecordExternal : 0);
  }

  void await_mark(int number) override {
    call("wait for the GPU", api().cuEventSynchronize, events_[number].get());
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

 private:
  template <class... Parameters>
  void call(std::string_view action, driver::Result (*function)(Parameters...),
            std::type_identity_t<Parameters>... arguments) const {
    const Current current(context_);
    check(function(arguments...), action);
  }

  bool is_pinned(const void* memory) const {
    int attribute = driver::kPointerMemoryType, type = 0;  // Stays zero for ordinary memory.
    void* answer = &type;
    call("inspect an input", api().cuPointerGetAttributes, 1, &attribute, &answer,
         reinterpret_cast<DevicePointer>(memory));
    return type != 0;
  }

  std::shared_ptr<driver::OpaqueEvent> create_event(unsigned flags) const {
    driver::Event event = nullptr;
    call("create an event", api().cuEventCreate, &event, flags);
    return own(context_, event, api().cuEventDestroy_v2);
  }

  std::vector<driver::GraphNode> last_recorded_nodes() const {
    int status = 0;
    const driver::GraphNode* nodes = nullptr;
    const void* edges = nullptr;
    size_t count = 0;
    call("inspect a graph", api().cuStreamGetCaptureInfo_v3, stream_, &status, nullptr, nullptr,
         &nodes, &edges, &count);
    if (count == 0) fail("cannot capture a CUDA graph");
    return {nodes, nodes + count};
  }

  /// Null if the capture failed.
  std::shared_ptr<driver::OpaqueGraph> end_capture(driver::Stream outer) {
    const Current current(context_);
    recording_ = nullptr;
    stream_ = outer;
    driver::Graph graph = nullptr;
    return api().cuStreamEndCapture(own_.get(), &graph) == 0
               ? own(context_, graph, api().cuGraphDestroy)
               : nullptr;
  }

  Allocator allocate_;
  driver::Context context_;
  driver::Stream stream_ = nullptr;  ///< The own one, or the caller's.
  std::shared_ptr<driver::OpaqueStream> own_;
  std::shared_ptr<driver::OpaqueEvent> released_;
  bool was_lent_ = false;  ///< Until then, all work has been on one stream and needs no event.
  std::vector<std::shared_ptr<driver::OpaqueEvent>> events_;
  std::unique_ptr<Blas> blas_;
  std::unique_ptr<Dnn> dnn_;
  DriverRecording* recording_ = nullptr;
};

}  // namespace

std::unique_ptr<Stream> create_driver_stream(driver::Context context, Allocator for_workspaces) {
  return std::make_unique<DriverStream>(context, std::move(for_workspaces));
}

}  // namespace kiln::cuda
