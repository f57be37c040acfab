#include "targets/cuda/codegen/gemm/wgmma_launch.h"

#include "ir/products.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "support/text.h"
#include "targets/cuda/codegen/epilogue.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

/// Inline PTX has to name each accumulator, so the instruction is generated for the tile's width.
std::string spell_wgmma(const GemmCall& call, int n) {
  using fmt::arg;
  static const std::map<DType, std::string_view> types = {
      {DType::I8, "s32.s8.s8"},           {DType::U8, "s32.u8.s8"},
      {DType::F8E4M3FN, "f32.e4m3.e4m3"}, {DType::F16, "f32.f16.f16"},
      {DType::BF16, "f32.bf16.bf16"},     {DType::F32, "f32.tf32.tf32"}};
  const std::vector<int> sums = sequence(0, n / 2);
  const DType dtype = call.operand_type;
  // Floats take a sign for each operand, and those of 16 bits also whether to transpose it.
  std::string flags = is_float(dtype) ? ", 1, 1" : "";
  if (is_narrow_float(dtype))
    flags += fmt::format(", {:d}, {:d}", call.a.is_column_major, !call.b.is_column_major);
  const auto operand = [&](int i) {
    return fmt::format(R"("+{}"(d[{}]))", is_float(dtype) ? 'f' : 'r', i);
  };
  return fmt::format(R"(template <class D>
  DEVICE static void wgmma(D& d, u64 a, u64 b, int accumulates) {{
    asm volatile("{{ .reg .pred p; setp.ne.u32 p, %{accumulates}, 0; "
                 "wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types} {{%{names}}}, %{a}, %{b}, p{flags}; }}"
                 : {operands}
                 : "l"(a), "l"(b), "r"(accumulates));
  }})",
                     arg("n", n), arg("k", 32 / size_of(dtype)), arg("types", types.at(dtype)),
                     arg("names", join(sums, ", %")), arg("operands", join(mapped(sums, operand))),
                     arg("a", sums.size()), arg("b", sums.size() + 1),
                     arg("accumulates", sums.size() + 2), arg("flags", flags));
}

/// A load moves one K tile, of `across` rows of A or columns of B.
TensorMap with_box(TensorMap map, bool is_k_major, int across) {
  const int block_k = shared_layout::WgmmaGemm::K_TILE_BYTES / size_of(map.dtype);
  map.box = is_k_major ? std::array{block_k, across} : std::array{across, block_k};
  return map;
}

/// Enough chunks for the warps that share a CTA's last tile, and no more.
int items_for(const Tiling& tiling, const Epilogue& epilogue) {
  const int elements = tiling.block_m / tiling.split_k * tiling.block_n / epilogue.parts();
  const auto share =
      static_cast<int>(ceil_div(elements, epilogue.vector_width() * 2 * tiling.block_m));
  // More warps have fewer registers each. Bytes take few, and need more loads to be in flight.
  const bool halves = tiling.has_wide_epilogue() && !epilogue.reads_bytes();
  const int most = std::max(epilogue.most_items() / (halves ? 2 : 1), 1);
  return std::min(std::max(share, 2), most);
}

std::vector<Tiling> tilings_to_compile(const GemmProblem& problem, const StepBuilder& b) {
  const Gpu& gpu = b.gpu();
  const std::vector<Tiling> usable = problem.usable_tilings(gpu);
  const auto named = std::ranges::find(usable, gpu.options.matmul, &Tiling::name);
  if (named != usable.end()) return {*named};
  return gpu.options.tunes ? usable : problem.shortlist(gpu, b.kinds_of_layer());
}

/// All of a launch that does not depend on its tiling.
class WgmmaLaunch {
 public:
  WgmmaLaunch(StepBuilder& b, const FusedOp& op, const GemmProblem& problem,
              const OperandMaps& maps, const Epilogue& epilogue,
              const std::optional<Prologue>& prologue)
      : b_(b),
        op_(op),
        problem_(problem),
        call_(problem.call),
        maps_(maps),
        epilogue_(epilogue),
        config_(op.producer ? "conv/back_to_back" : "gemm/wgmma_gemm") {
    configure();
    const std::string finish = epilogue.lambda(parameters_, epilogue.vector_width());
    const std::string columns = connect_scale_and_bias(b, *op.anchor, call_, parameters_);
    const std::string residual = connect_residual();
    const std::string first = op.producer ? connect_pair() : connect_prologue(prologue);
    const std::string backwards = b.add_direction(parameters_);
    const std::string sizes = parameters_.spell_ints({call_.batch, call_.m});
    const std::string width = parameters_.spell_ints({problem.line.width});
    body_ =
        fmt::format("  const wgmma_gemm::TileScheduler<Kernel::C> tiles = {{{}, int({}), {}}};\n",
                    sizes, backwards, width);
    // The grid follows the bound of a device size, so a whole cluster may have no tile.
    if (is_on_device(call_.m))
      body_ += "  if (tiles.first() >= tiles.count()) return await_previous_kernel();\n";
    body_ += fmt::format("  Kernel::run(a, b, {{{}}}, tiles, {{{}}}, {{{}}},\n  {}, {});\n",
                         columns, connect_im2col(), residual, first, finish);
  }

  Variant variant_for(const Tiling& tiling, const Call& call) const {
    constexpr int kMostRows = 1 << 30, kMostTiles = 1 << 28;  // The kernel counts in 32 bits.
    return {op_.producer ? "paired" : tiling.name(),
            {{problem_.rows(tiling), kMostRows, "the number of rows"},
             {problem_.tiles(tiling), kMostTiles, "the number of tiles"}},
            problem_.time(tiling, b_.gpu()),
            {call}};
  }

  Instantiation instance_for(const Tiling& tiling) const {
    constexpr int kTransposedBox = 64;
    const Gpu& gpu = b_.gpu();
    const int a_box = call_.a.is_column_major ? kTransposedBox : tiling.block_m;
    const int halo = problem_.halo(tiling);
    const int b_box = problem_.box_of_b(tiling);
    const auto [b_is_resident, stages, bytes] = problem_.pipeline_for(tiling, gpu);
    const auto instruction_n =
        static_cast<int>(op_.producer ? round_up(problem_.middle, 16) : tiling.block_n);
    KernelConfig config = config_;
    config.set_int("BLOCK_M", tiling.block_m)
        .set_int("BLOCK_N", tiling.block_n)
        .set_int("A_BOX", a_box)
        .set_int("B_BOX", b_box)
        .set_int("STAGES", stages)
        .set_int("MULTICAST", tiling.multicast)
        .set_int("SPLIT_K", tiling.split_k)
        .set_bool("B_IS_RESIDENT", b_is_resident)
        .set_int("SHARED_TAPS", tiling.shared_taps)
        .set_int("HALO", halo)
        .set_int("EPILOGUE_WARPS", tiling.epilogue_warps)
        .set_int("STAGING_STAGES", tiling.staging_stages())
        .set_int("ITEMS", items_for(tiling, epilogue_))
        .add_member(spell_wgmma(call_, instruction_n));
    Parameters parameters = parameters_;
    TensorMap a = with_box(maps_.a, !call_.a.is_column_major, a_box + halo);
    if (halo > 0) a.windows[0].count += halo;
    parameters.add("a", a);
    parameters.add("b", with_box(maps_.b, call_.b.is_column_major, b_box));
    std::string name = fmt::format("{}_wgmma_{}", b_.step.name, tiling.name());
    std::ranges::replace(name, '/', '_');
    const Entry entry{.name = name,
                      .body = body_,
                      .blocks = problem_.blocks(tiling, gpu),
                      .threads = tiling.threads(),
                      .shared_bytes = bytes,
                      .blocks_per_sm = tiling.ctas_per_sm,
                      .cluster = tiling.cluster()};
    return {config, parameters, entry};
  }

 private:
  void configure() {
    const Anchor& anchor = *op_.anchor;
    const ProductOperands operands = ProductOperands::of(anchor.node);
    const auto is_weight = [&](Value row) {
      return !row || anchor.view_of(row).base->is<op::Input>();
    };
    const Value residual = epilogue_.residual();
    config_.set_type("Element", call_.operand_type)
        .set_type("Result", call_.result_type)
        .set_int("N", call_.n)
        .set_int("K", call_.k)
        .set_bool("A_IS_K_MAJOR", !call_.a.is_column_major)
        .set_bool("B_IS_K_MAJOR", call_.b.is_column_major)
        .set_bool("A_IS_BATCHED", is_batched(call_, call_.a))
        .set_bool("B_IS_BATCHED", is_batched(call_, call_.b))
        .set_bool("B_IS_WEIGHT", weights_of(anchor) && !operands.weights->is<op::Unpack>())
        .set_bool("BIAS_IS_WEIGHT", is_weight(operands.bias) && is_weight(operands.scale))
        .set_bool("HAS_BIAS", call_.bias.has_value())
        .set_bool("HAS_PROLOGUE", problem_.has_prologue)
        .set_bool("IS_CONVOLUTION", !maps_.a.windows.empty())
        .set_int("AXES", std::ssize(maps_.a.windows))
        .set_bool("IS_ZERO_PADDED", problem_.is_zero_padded)
        .set_int("GROUPS", problem_.groups)
        .set_int("V", epilogue_.vector_width())
        .set_int("PARTS", problem_.parts)
        .set_int("RESIDUAL_SIZE", residual ? size_of(residual->dtype()) : 0);
    set_filter(config_, maps_.taps, maps_.sliding);
  }

  std::string connect_residual() {
    const Value residual = epilogue_.residual();
    return residual ? parameters_.add("const char*", "residual", b_.address_of(residual)) : "";
  }

  std::string connect_prologue(const std::optional<Prologue>& prologue) {
    // Small beside L2, so that the prefetch does not push out what is in use.
    constexpr int64_t kMostPrefetchedBytes = 12 << 20;
    const std::string next =
        connect_next_weights(b_, *op_.anchor, kMostPrefetchedBytes, parameters_);
    return next + ", " + (prologue ? prologue->lambda(b_, parameters_) : "nullptr");
  }

  /// The second GEMM's weights, and what finishes the first.
  std::string connect_pair() {
    constexpr int kBlockN = 128;
    const Anchor& first = *op_.producer->anchor;
    GemmCall second = describe_gemm(*op_.anchor, b_.gpu());
    second.b.address = b_.read(op_.anchor->operands[1].base);
    parameters_.add("weights", with_box(maps_of(second).b, true, kBlockN));
    const auto address = read_row(b_, first, ProductOperands::of(first.node).bias);
    config_.set_int("MIDDLE", problem_.middle).set_bool("HAS_FIRST_BIAS", address.has_value());
    const std::string bias =
        parameters_.add_optional(pointer_to_const(call_.result_type), "first_bias", address);
    return fmt::format("weights, {}, {}", bias, lambda_between(b_, *op_.producer, 2, parameters_));
  }

  std::string connect_im2col() {
    std::string members = parameters_.spell_ints(maps_.im2col);
    if (!problem_.is_zero_padded) return members;
    const TensorMap& image = maps_.a;
    const std::string pointer = pointer_to_const(image.dtype);
    const auto stride = [&](int axis) {
      return floor_div(image.strides[axis], size_of(image.dtype));
    };
    const auto axes = static_cast<int>(image.windows.size());
    std::vector<std::string> memory = {parameters_.add(pointer, "pixels", image.address),
                                       parameters_.add(pointer, "filters", maps_.b.address),
                                       parameters_.add("i64", "image_stride", stride(axes))};
    for (int axis = 0; axis < axes; ++axis) {
      const std::string name(1, "xyz"[axis]);
      const std::string size = parameters_.add("i64", name + "_size", image.extents[1 + axis]);
      const std::string step = parameters_.add("i64", name + "_stride", stride(axis));
      memory.push_back(fmt::format("{{{}, {}}}", size, step));
    }
    return fmt::format("{}, {{{}}}", members, join(memory));
  }

  StepBuilder& b_;
  const FusedOp& op_;
  const GemmProblem& problem_;
  const GemmCall& call_;
  const OperandMaps& maps_;
  const Epilogue& epilogue_;
  KernelConfig config_;
  Parameters parameters_;
  std::string body_;
};

}  // namespace

Variants wgmma_variants(StepBuilder& b, const FusedOp& op, GemmProblem problem,
                        const OperandMaps& maps, const std::optional<Prologue>& prologue) {
  const Epilogue epilogue(b, op);
  problem.parts = epilogue.parts();
  problem.block = epilogue.block();
  problem.can_split_k = !epilogue.stores_unaligned_rows() && !b.gpu().options.batch_invariant;
  problem.effort = epilogue.effort();
  problem.has_prologue = prologue.has_value();
  problem.is_zero_padded = op.anchor->node->conv() && op.anchor->node->conv()->pads_weights;
  const WgmmaLaunch launch(b, op, problem, maps, epilogue, prologue);
  const std::vector<Tiling> tilings = tilings_to_compile(problem, b);
  const std::vector<Call> calls =
      b.launch_each(mapped(tilings, [&](const Tiling& x) { return launch.instance_for(x); }));
  Variants variants;
  for (size_t i = 0; i < tilings.size(); ++i)
    variants.push_back(launch.variant_for(tilings[i], calls[i]));
  return variants;
}

}  // namespace kiln::cuda
