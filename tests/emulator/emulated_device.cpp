// A GPU on the host: kernels are compiled by the host's compiler, under AddressSanitizer, and each
// launch gets a copy of each buffer that is exactly as large as the plan says.

#include <unistd.h>

#include <cstring>
#include <mutex>

#include "emulator/fake_device.h"
#include "emulator/tensor_map.h"
#include "emulator/threads.h"
#include "emulator/warp_instructions.h"
#include "ir/decompose.h"
#include "ir/evaluate.h"
#include "support/algorithm.h"
#include "support/disk_cache.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/narrow_float.h"
#include "support/shared_library.h"
#include "support/text.h"

namespace kiln::cuda {
namespace {

namespace fs = std::filesystem;

std::string hash_of_headers() {
  std::string text;
  for (const Path folder : {EMULATOR_FOLDER, KERNELS_FOLDER}) {
    std::vector<Path> files(fs::recursive_directory_iterator(folder), {});
    std::ranges::sort(files);
    for (const Path& file : files) {
      if (file.extension() == ".h" || file.extension() == ".cuh") text += read_file(file).view;
    }
  }
  return content_hash(text);
}

Path compile_for_host(const std::string& source) {
  static const std::string headers = hash_of_headers();
  const Path folder = cache_folder() / "emulated";
  Path library = folder / (content_hash(headers + source) + ".so");
  if (fs::exists(library)) return library;
  fs::create_directories(folder);
  const std::string draft = fmt::format("{}.{}", library.string(), getpid());
  write_file(draft + ".cpp", {source});
  // The stand-ins come first, and hide the kernels' headers of the same names. This program has the
  // libraries already, and linking them takes as long as compiling.
  const std::string command = fmt::format(
      "'{0}' -std=c++17 -g1 -w -shared -fPIC -fvisibility=hidden -nodefaultlibs "
      "-fsanitize=address,alignment,integer-divide-by-zero "
      "-fno-sanitize-recover=all -I'{1}' -I'{1}/kernels' -I'{2}' '{3}.cpp' -lgcc -o '{3}'",
      HOST_COMPILER, EMULATOR_FOLDER, KERNELS_FOLDER, draft);
  if (std::system(command.c_str()) != 0) fail("cannot compile {}.cpp for the host", draft);
  fs::rename(draft, library);
  fs::remove(draft + ".cpp");
  return library;
}

/// Compiled when it is first launched, as most variants never are.
class HostModule final : public Module {
 public:
  explicit HostModule(std::string source) : source_(std::move(source)) {}

  const SharedLibrary& library() const {
    const std::scoped_lock lock(mutex_);
    if (!library_) library_ = std::make_unique<SharedLibrary>(compile_for_host(source_));
    return *library_;
  }

 private:
  std::string source_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<SharedLibrary> library_;
};

/// The copies that one launch works on. Buffers that share their place share a copy.
class Copies {
 public:
  explicit Copies(const Frame& frame) : frame_(frame) {}

  char* operator()(const plan::Address& address) {
    const DevicePointer start = frame_.buffers[address.buffer];
    const int64_t bytes = frame_.bytes[address.buffer];
    std::shared_ptr<void>& copy = copies_[{start, bytes}];
    if (!copy) {
      copy = allocate_exactly(bytes);
      std::memcpy(copy.get(), on_host(start), bytes);
    }
    return static_cast<char*>(copy.get()) + frame_(address.offset);
  }

  void write_back() const {
    for (const auto& [place, copy] : copies_)
      std::memcpy(on_host(place.first), copy.get(), place.second);
  }

 private:
  const Frame& frame_;
  std::map<std::pair<DevicePointer, int64_t>, std::shared_ptr<void>> copies_;
};

EmulatedTensorMap encode(const TensorMap& map, const Frame& frame, Copies& copies) {
  EmulatedTensorMap encoded{copies(map.address), {}, {}};
  ensure(frame(map.address) % 16 == 0, "TMA needs an aligned address");
  const int axes = static_cast<int>(map.windows.size()), rank = axes == 0 ? 4 : axes + 2;
  ensure(std::ssize(map.extents) == rank && std::ssize(map.strides) == rank - 1,
         "a tensor map has the wrong rank");
  for (int axis = 0; axis < rank; ++axis) {
    encoded.extents[axis] = frame(map.extents[axis]);
    ensure(encoded.extents[axis] > 0, "TMA cannot describe an empty tensor");
    if (axis == 0) continue;
    encoded.strides[axis - 1] = frame(map.strides[axis - 1]);
    ensure(encoded.strides[axis - 1] > 0 && encoded.strides[axis - 1] % 16 == 0,
           "TMA needs aligned strides");
  }
  for (int i = 0; i < axes; ++i) {
    const TensorMap::Starts& given = map.windows[i];
    encoded.starts[i] = {frame(given.first), frame(given.count), given.stride};
    const auto [least, most] =
        std::minmax({frame(given.first), frame(given.last(map.extents[1 + i]))});
    const int limit = 1 << (16 / axes - 1);
    ensure(given.stride <= 8 && least >= -limit && most < limit, "TMA cannot slide so far");
  }
  return encoded;
}

/// A dense copy of a strided batch of matrices.
Tensor read_matrices(const char* base, const GemmOperand& matrix, DType dtype, const Extents& shape,
                     const Frame& frame) {
  const int64_t leading = frame(matrix.leading_stride),
                between_batches = frame(matrix.batch_stride), size = size_of(dtype);
  ensure(leading >= shape[matrix.is_column_major ? 1 : 2],
         "cuBLASLt needs a leading stride that spans the matrix");
  Tensor tensor(dtype, shape);
  for (int64_t i = 0; i < tensor.count(); ++i) {
    const int64_t column = i % shape[2], row = i / shape[2] % shape[1],
                  batch = i / shape[2] / shape[1];
    const int64_t offset =
        batch * between_batches +
        (matrix.is_column_major ? column * leading + row : row * leading + column);
    std::memcpy(tensor.writable_bytes() + i * size, base + offset * size, size);
  }
  return tensor;
}

class EmulatedDevice final : public FakeDevice {
 public:
  // With few SMs, small tensors reach the variants that are meant for large ones.
  EmulatedDevice()
      : FakeDevice({.name = "Emulated GPU",
                    .capability = requested_capability().value_or(90),
                    .sms = 2,
                    .has_cudnn = true}) {}

  LoadedModules load(const Modules& sources, BlobStore&) override {
    return {mapped(sources,
                   [](const std::string& source) -> std::unique_ptr<Module> {
                     return std::make_unique<HostModule>(source);
                   }),
            static_cast<int>(sources.size())};
  }

  void run_kernel(const Module& module, const KernelCall& call, const Frame& frame) override {
    using Slot = std::variant<char*, int64_t, DevicePointer, EmulatedTensorMap>;
    Copies copies(frame);
    auto slots = mapped(call.arguments, [&](const Argument& argument) {
      return std::visit(
          Overloaded{[&](const plan::Address& address) -> Slot { return copies(address); },
                     [&](const TensorMap& map) -> Slot { return encode(map, frame, copies); },
                     [&](const auto& word) -> Slot { return frame(word); }},
          argument);
    });
    std::vector<void*> arguments;
    arguments.reserve(slots.size());
    for (Slot& slot : slots)
      std::visit([&](auto& value) { arguments.push_back(static_cast<void*>(&value)); }, slot);
    static std::mutex one_grid;
    const std::scoped_lock lock(one_grid);
    set_dynamic_shared_bytes(call.shared_bytes);
    const SharedLibrary& library = dynamic_cast<const HostModule&>(module).library();
    run_grid(frame(call.blocks), call.threads,
             library.function<void(void**)>(("call_" + call.entry).c_str()), arguments.data());
    copies.write_back();
  }

  void require_library_type(DType dtype) const {
    ensure(dtype != DType::BF16 || info().capability >= 80,
           "a library is given bfloat16 on Turing");
  }

  void run_matmul(const GemmCall& call, const Frame& frame) override {
    require_library_type(call.operand_type);
    Copies copies(frame);
    const int64_t batch = frame(call.batch), rows = frame(call.m), columns = frame(call.n),
                  depth = frame(call.k);
    ensure(batch > 0 && rows > 0 && columns > 0 && depth > 0, "cuBLASLt is given an empty product");
    std::vector<Tensor> operands = {read_matrices(copies(call.a.address), call.a, call.operand_type,
                                                  {batch, rows, depth}, frame),
                                    read_matrices(copies(call.b.address), call.b, call.operand_type,
                                                  {batch, depth, columns}, frame)};
    if (call.bias)
      operands.push_back(read_matrices(copies(*call.bias), {{}, false, columns, 0},
                                       call.result_type, {1, 1, columns}, frame));
    const Tensor result =
        evaluate({op::MatMul{}, {}, {call.result_type, {batch, rows, columns}}}, operands, {});
    std::memcpy(copies(call.result), result.bytes().data(), result.bytes().size());
    copies.write_back();
  }

  void run_convolution(const ConvolutionCall& call, const Frame& frame) override {
    require_library_type(call.dtype);
    Copies copies(frame);
    Graph graph;
    Builder b(graph, {.fold_constants = false});
    const auto read = [&](const ConvolutionCall::Array& array) {
      Tensor tensor(call.dtype, evaluate(array.shape, frame.sizes));
      ensure(tensor.count() > 0, "cuDNN is given an empty tensor");
      std::memcpy(tensor.writable_bytes(), copies(array.address), tensor.bytes().size());
      return b.cast(b.constant(tensor), DType::F32);
    };
    const Value image = read(call.image), by_filter = read(call.weights),
                weights = b.move_axis(by_filter, 0, image->rank() - 1);
    op::Conv conv{call.sliding,
                  static_cast<int>(image->dim(-1).offset() / weights->dim(-2).offset())};
    const Shape shape = to_shape(evaluate(call.result.shape, frame.sizes));
    for (int i = 0; i < image->rank() - 2; ++i) {
      const Dim before = conv.sliding.before[i] = frame(conv.sliding.before[i]);
      const Dim room =
          image->dim(1 + i) + 2 * before - (weights->dim(i) - 1) * conv.sliding.dilations[i] - 1;
      ensure(shape[1 + i] == floor_div(room, conv.sliding.strides[i]) + 1,
             "cuDNN needs even padding");
    }
    std::map<Value, Tensor> known;
    Value sums = decompose_windows(b, b.add(conv, {image, weights}, {DType::F32, shape}));
    if (call.adds) sums = b.apply(ScalarOp::Add, {sums, read(call.result)});
    const Tensor result = evaluate_from_sizes(b.cast(sums, call.dtype), {}, known);
    std::memcpy(copies(call.result.address), result.bytes().data(), result.bytes().size());
    copies.write_back();
  }
};

}  // namespace

std::shared_ptr<Device> open_device(int) {
  static const auto device = std::make_shared<EmulatedDevice>();
  return device;
}

std::vector<std::string> describe_libraries() { return {"Driver: emulated"}; }

extern "C" double sum_of_products(const float* a, const float* b, int count) {
  return std::transform_reduce(a, a + count, b, 0.0, std::plus(),
                               [](double x, double y) { return x * y; });
}
extern "C" float half_to_float(unsigned short bits) {
  return static_cast<float>(static_cast<double>(std::bit_cast<Float16>(bits)));
}
extern "C" unsigned floats_to_halves(float low, float high) {
  return Float16(low).bits | unsigned{Float16(high).bits} << 16;
}
extern "C" unsigned floats_to_bfloats(float low, float high) {
  return BFloat16(low).bits | unsigned{BFloat16(high).bits} << 16;
}

}  // namespace kiln::cuda
