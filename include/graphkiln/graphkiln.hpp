// Graphkiln for C++17 and later. Every function throws InputError or SystemError when it fails.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "graphkiln/error.hpp"
#include "graphkiln/metadata.hpp"

#pragma GCC visibility push(default)

namespace graphkiln {

/// The numbers are ONNX's. An element of fewer than 8 bits lies in the low bits of its own byte.
enum class DType : std::uint8_t {
  Float32 = 1,
  UInt8 = 2,
  Int8 = 3,
  UInt16 = 4,
  Int16 = 5,
  Int32 = 6,
  Int64 = 7,
  Bool = 9,
  Float16 = 10,
  Float64 = 11,
  UInt32 = 12,
  UInt64 = 13,
  BFloat16 = 16,
  Float8E4M3FN = 17,
  Float8E4M3FNUZ = 18,
  Float8E5M2 = 19,
  Float8E5M2FNUZ = 20,
  UInt4 = 21,
  Int4 = 22,
  Float4E2M1 = 23,
  Float8E8M0 = 24,
  UInt2 = 25,
  Int2 = 26,
};

using Shape = std::vector<std::int64_t>;

/// The device of a tensor that is on no GPU.
constexpr int kHost = -1;

/// A dense row-major array. Copies share their elements.
class Tensor {
 public:
  Tensor() = default;
  /// On the host, and uninitialised.
  Tensor(DType dtype, Shape shape);
  /// A view of the caller's memory, on the host or on a GPU. It keeps `owner` alive.
  Tensor(DType dtype, Shape shape, const void* data, int device = kHost,
         const std::shared_ptr<const void>& owner = {});

  /// Takes over the elements of a vector.
  template <class T>
  static Tensor of(Shape shape, std::vector<T> elements) {
    const auto owner = std::make_shared<std::vector<T>>(std::move(elements));
    Tensor tensor(dtype_of<T>(), std::move(shape), owner->data(), kHost, owner);
    tensor.require(dtype_of<T>(), owner->size());
    return tensor;
  }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int device() const { return device_; }
  /// The number of elements.
  std::size_t size() const;

  void* data() const { return const_cast<void*>(data_.get()); }
  /// Refuses a T that is not the type of the elements.
  template <class T>
  T* data() const {
    require(dtype_of<std::remove_const_t<T>>(), size());
    return static_cast<T*>(data());
  }

 private:
  template <class T>
  static constexpr DType dtype_of() {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8);
    constexpr bool kSigned = std::is_signed_v<T>;
    if (std::is_same_v<T, bool>) return DType::Bool;
    if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::Float32 : DType::Float64;
    if (sizeof(T) == 1) return kSigned ? DType::Int8 : DType::UInt8;
    if (sizeof(T) == 2) return kSigned ? DType::Int16 : DType::UInt16;
    if (sizeof(T) == 4) return kSigned ? DType::Int32 : DType::UInt32;
    return kSigned ? DType::Int64 : DType::UInt64;
  }

  void require(DType dtype, std::size_t count) const;

  DType dtype_ = DType::Float32;
  Shape shape_ = {0};
  int device_ = kHost;
  std::shared_ptr<const void> data_;
};

using Tensors = std::map<std::string, Tensor>;

/// What is known of an input or an output before a run.
struct TensorInfo {
  struct Dimension {
    std::int64_t size;  ///< -1 if it is open.
    std::string label;  ///< Of an open one, such as "batch" or "past + sequence". It may be empty.
  };

  std::string name;
  std::optional<DType> dtype;
  std::optional<std::vector<Dimension>> shape;
};

/// A saved program keeps `target`, `precision`, `fixed_dims`, `disable_passes`, `use`,
/// `exhaustive_tune`, `padded_outputs` and `batch_invariant`.
struct Options {
  /// "gpu", "cpu" or "ref". By default the one that was saved, or else the best that is usable.
  std::string target;
  /// "fp32", "tf32", "fp16" or "bf16". Inputs and outputs keep their types.
  std::string precision;
  /// Compiles for only this size of the dimensions with each label.
  std::map<std::string, std::int64_t> fixed_dims;
  /// Which of the visible GPUs.
  int device = 0;
  /// For a run on "cpu". Zero for one on each usable core.
  int threads = 0;
  /// The most bytes of weights, activations and outputs that the program may hold.
  std::optional<std::int64_t> memory_limit;
  /// Called often while compiling, on the caller's thread. What it throws ends the work. `total` is
  /// zero where it is not known.
  std::function<void(std::string_view stage, std::int64_t done, std::int64_t total)> progress;
  /// Folders besides the model's own into which its external data may lead.
  std::vector<std::string> external_data_folders;
  /// The compilation throws Cancelled after this many seconds.
  std::optional<double> timeout;
  /// Whether a program that narrows float32 to "fp16" looks for overflow, and mends it. Its runs
  /// then wait for their work, even on the caller's stream.
  bool check_overflow = true;
  /// The optimisations to switch off, such as "fuse_attention".
  std::vector<std::string> disable_passes;
  /// Forces a kind of GPU kernel for "matmul" or "attention", as in {{"matmul", "library"}}.
  std::map<std::string, std::string> use;
  /// On "gpu", the first run at each size times the kernels for it, and keeps the fastest.
  bool exhaustive_tune = false;
  /// For the random operators that have none. Without it, their numbers never repeat.
  std::optional<std::uint64_t> seed;
  /// What outputs hold where the attention mask marks padding. "exact", the default, gives what the
  /// model computes. "zeros" gives zeros, so that those positions need not be computed.
  std::string padded_outputs;
  /// Whether a row's outputs must have the same bits alone and in any batch.
  bool batch_invariant = false;

  /// Sets any of the above but `progress` from text, as in set("fixed_dims", "batch=1"). An unknown
  /// name or a bad value is refused at once. A list or a map grows with each call.
  void set(const std::string& name, const std::string& value);
  /// What set() has been given. These apply after the members above, which set() leaves alone.
  std::vector<std::pair<std::string, std::string>> by_name;
};

struct TensorType {
  DType dtype;
  Shape shape;
};

struct RunOptions {
  /// Buffers for any of the outputs, of their exact types and shapes.
  Tensors outputs;
  /// A cudaStream_t. Where any tensor is on the GPU, the work is queued on it.
  void* stream = nullptr;
  /// Makes the buffer for each other output, once its shape is known.
  std::function<Tensor(const std::string& name, const TensorType&)> allocate;
  /// The run throws Cancelled after this many seconds, or once the function says so. That is called
  /// often, on the caller's thread, and must not run a program itself.
  std::optional<double> timeout;
  std::function<bool()> is_cancelled;
};

/// A model that is compiled for every size of its inputs. Copies share it, and any number of
/// threads may run it at once.
class Program {
 public:
  /// If any input is on the GPU, so are the outputs that have no buffer, and they are ready in the
  /// order of the stream. Outputs on the host are ready on return.
  Tensors run(const Tensors& inputs, const RunOptions& options = {}) const;

  /// In the model's order.
  const std::vector<TensorInfo>& inputs() const;
  const std::vector<TensorInfo>& outputs() const;
  /// The inputs that have a default in the model. A run may give them too.
  const std::vector<TensorInfo>& overridable_inputs() const;
  const Metadata& metadata() const;
  std::string target() const;

  /// Takes the memory that these sizes need, by their labels, ahead of traffic.
  void warm_up(const std::map<std::string, std::int64_t>& sizes) const;
  /// Gives back the memory that no run is using, but for the weights.
  void trim() const;

  /// Refuses to replace the model or its external data, unless that is a .kiln file.
  void save(const std::string& path) const;

 private:
  struct State;
  friend struct ProgramFactory;
  explicit Program(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

Program compile(const std::string& path, const Options& options = {});
/// From an ONNX model in memory, which is copied.
Program compile_bytes(std::string_view model, const Options& options = {});
/// Opens what Program::save() wrote.
Program load(const std::string& path, const Options& options = {});

/// Why a token is the last of its row, if it is.
enum class Ending : std::uint8_t { None, StopToken, Length, Capacity };

struct Token {
  std::int64_t row = 0;  ///< The number of the prompt that it continues.
  std::int64_t id = 0;
  Ending ending = Ending::None;
  /// With `logprobs`: the model's own, and the likeliest tokens at its place with theirs.
  std::optional<float> logprob;
  std::vector<std::pair<std::int64_t, float>> top_logprobs;
  /// With Whisper's timestamps, the seconds at which its segment starts and ends.
  std::optional<std::pair<double, double>> segment;
};

/// What is left open follows the settings in the model's folder.
struct GenerationOptions {
  std::optional<std::int64_t> max_new_tokens;
  /// Tokens are drawn only if one of these three is given.
  std::optional<double> temperature, top_p;
  std::optional<std::int64_t> top_k;
  /// The same one draws the same tokens.
  std::optional<std::uint64_t> seed;
  /// Gives each token its log-probability, and this many of the likeliest tokens.
  std::optional<std::int64_t> logprobs;
  /// Any of the above, "capacity", or a setting of generation_config.json. A value is JSON, or else
  /// a bare string, as in {{"num_beams", "4"}, {"language", "de"}}.
  std::map<std::string, std::string> settings;
  /// On the host: the encoder's, such as Whisper's input_features. They are copied.
  Tensors inputs;
};

/// The tokens of one request, which is cancelled when the last copy of this goes.
class Generation {
 public:
  /// Waits for a token of any row, and gives nothing at the end. One thread at a time may call it.
  std::optional<Token> next();
  /// Any thread may call it.
  void cancel() const;

 private:
  struct State;
  friend class Generator;
  explicit Generation(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

/// A decoder that is compiled to generate. Copies share it, and the requests of any number of
/// threads join one running batch.
class Generator {
 public:
  /// `path` is an exported folder, or its decoder's file.
  explicit Generator(const std::string& path, const Options& options = {});

  /// Each prompt is a row. An encoder that takes `inputs` needs none.
  Generation generate(const std::vector<std::vector<std::int64_t>>& prompts,
                      const GenerationOptions& options = {}) const;

 private:
  struct State;

  std::shared_ptr<const State> state_;
};

using Attribute = std::variant<std::int64_t, float, std::string, Tensor, std::vector<std::int64_t>,
                               std::vector<float>, std::vector<std::string>>;
using Attributes = std::map<std::string, Attribute>;

/// One run of a custom operator. It must fill the outputs, and keep none of this.
struct OperatorCall {
  std::vector<Tensor> inputs, outputs;
  Attributes attributes;
  void* stream;  ///< The cudaStream_t on which a device implementation must queue its work.
};

/// Any thread may call these. It needs `shapes`, and `host` or `device` or both.
struct CustomOperator {
  std::function<std::vector<TensorType>(const std::vector<TensorType>& inputs, const Attributes&)>
      shapes;
  std::function<void(const OperatorCall&)> host, device;
};

/// For every program in the process, in place of any earlier one with these names.
void register_operator(const std::string& domain, const std::string& name,
                       const CustomOperator& definition);

enum class LogLevel : std::uint8_t { Error, Warning, Info, Debug };

/// Graphkiln prints nothing. Any thread may call the callback; an empty one drops the messages.
void set_log_callback(const std::function<void(LogLevel, std::string_view message)>& callback);

/// Such as "1.2.3".
const char* version();

}  // namespace graphkiln

#pragma GCC visibility pop
