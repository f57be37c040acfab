#include "targets/cuda/codegen/pipeline.h"

#include <algorithm>

#include "ir/decompose.h"
#include "passes/overflow.h"
#include "passes/rules.h"
#include "targets/cuda/codegen/attention/bias_layout.h"
#include "targets/cuda/codegen/attention/block_mask.h"
#include "targets/cuda/codegen/attention/packed.h"
#include "targets/cuda/codegen/conv/channel_padding.h"
#include "targets/cuda/codegen/conv/shaping.h"
#include "targets/cuda/codegen/families.h"
#include "targets/cuda/codegen/gemm/row_order.h"
#include "targets/cuda/codegen/gemm/shared_matrices.h"
#include "targets/cuda/codegen/ops/group_norm.h"

namespace kiln::cuda {
namespace {

using MaybeGraph = std::optional<Graph>;

/// Replaces each node that is `wanted`, given its copy. Nothing, if the graph has none.
MaybeGraph replace_each(const Graph& graph, const Gpu& gpu,
                        const std::function<bool(Value)>& wanted,
                        const std::function<Value(Rewriter&, Value node, Value old)>& replace) {
  if (std::ranges::none_of(graph.nodes(), wanted)) return std::nullopt;
  return Rewriter::rebuild(graph, gpu.options.passes.builder_options(),
                           [&](Rewriter& b, Value old) {
                             return wanted(old) ? replace(b, b.copy(old), old) : b.copy(old);
                           });
}

MaybeGraph keep_quantised(const Graph& graph, const Gpu& gpu) {
  const Builder::Options building = gpu.options.passes.builder_options();
  const auto result = quantise_products(graph, building, [&](Value product) {
    return is_gemm(product) && !families_for(product, gpu).empty();
  });
  if (!result) return std::nullopt;
  return simplify(rewrite(*result, quantised_pooling_rules(), building), gpu.options.passes);
}

MaybeGraph decompose_ffts(const Graph& graph, const Gpu& gpu) {
  const auto result =
      replace_each(graph, gpu, &Node::is<op::Fft>, [](Rewriter& b, Value node, Value) {
        return node->is<op::Fft>() ? decompose_fft(b, node) : node;
      });
  if (!result) return std::nullopt;
  return simplify(*result, gpu.options.passes);
}

MaybeGraph fill_appended_outputs(const Graph& graph, const Gpu& gpu) {
  if (std::ranges::none_of(graph.outputs, appends_to_input)) return std::nullopt;
  return fill_appended(graph, gpu.options.passes.builder_options());
}

MaybeGraph rolls_as_views(const Graph& graph, const Gpu& gpu) {
  if (std::ranges::none_of(graph.nodes(), &Node::is<op::Concat>)) return std::nullopt;
  return rewrite(graph, roll_rules(), gpu.options.passes.builder_options());
}

/// What no family takes becomes im2col, and a matmul or a reduction.
MaybeGraph lay_out_windows(const Graph& graph, const Gpu& gpu) {
  return replace_each(graph, gpu, &Node::has_windows, [&](Rewriter& b, Value node, Value) {
    const Value laid_out = lay_out(b, fold_idle_axes(b, node), gpu);
    return laid_out ? b.reshape(laid_out, node->shape()) : decompose_windows(b, node);
  });
}

/// What no family takes, a matmul of wide integers, becomes a generated reduction.
MaybeGraph lay_out_matmuls(const Graph& graph, const Gpu& gpu) {
  const auto is_integer_or_quantised = [](Value node) {
    return node->is_matmul() && (node->is_quantised() || !is_float(node->dtype()));
  };
  return replace_each(graph, gpu, is_integer_or_quantised, [&](Rewriter& b, Value node, Value) {
    const Value laid_out = lay_out(b, node, gpu);
    return laid_out ? laid_out : decompose_matmul(b, node->inputs);
  });
}

MaybeGraph decompose_attentions(const Graph& graph, const Gpu& gpu,
                                std::vector<std::string>& unfused) {
  const auto has_no_kernel = [&](Value node) {
    return node->attention() && !why_no_family(node, gpu).empty();
  };
  return replace_each(graph, gpu, has_no_kernel, [&](Rewriter& b, Value node, Value old) {
    unfused.push_back(fmt::format("{}: {}", graph.origin_of(old), why_no_family(old, gpu)));
    return decompose_any_attention(b, node);
  });
}

/// A library picks its kernel by the sizes, so batch invariance needs every matmul to be our own.
/// Those that our GEMMs do not take become generated reductions.
MaybeGraph avoid_libraries(const Graph& graph, const Gpu& gpu) {
  constexpr int kColumnsOfARow = 8;  // TMA needs rows of a multiple of 16 bytes.
  if (!gpu.options.batch_invariant) return std::nullopt;
  return replace_each(graph, gpu, &Node::is<op::MatMul>, [&](Rewriter& b, Value node, Value) {
    Values operands = node->inputs;
    if (!lay_out(b, node, gpu)) {
      for (Value& x : operands) x = b.cast(x, widened(x->dtype()));
      return b.cast(decompose_matmul(b, operands), node->dtype());
    }
    Type type = node->type;
    type.shape.back() = kColumnsOfARow * ceil_div(node->dim(-1), kColumnsOfARow);
    for (size_t i = 1; i < operands.size(); ++i)
      operands[i] = b.pad(operands[i], operands[i]->rank() - 1, type.shape.back(), 0);
    return b.slice(b.add(node->op, operands, type), node->rank() - 1, 0, node->dim(-1));
  });
}

MaybeGraph split_group_norms(const Graph& graph, const Gpu& gpu) {
  return replace_each(graph, gpu, is_group_norm,
                      [](Rewriter& b, Value node, Value) { return split_group_norm(b, node); });
}

MaybeGraph pack_weights(const Graph& graph, const Gpu& gpu) {
  return pack_quantised_weights(
      graph, gpu.options.passes.builder_options(), WordOrder::ByColumns, [&](Value matmul) {
        return std::ranges::any_of(families_for(matmul, gpu), &KernelFamily::reads_packed_weights);
      });
}

}  // namespace

Pipeline gpu_pipeline(const Gpu& gpu, std::vector<std::string>& unfused) {
  using enum Pass;
  const auto on_gpu = [&](auto pass) {
    return [&, pass](const Graph& graph) { return pass(graph, gpu); };
  };
  const auto on_images = [&](auto pass) {
    return [&, pass](const Graph& graph) -> MaybeGraph {
      if (std::ranges::none_of(graph.nodes(), &Node::has_windows)) return std::nullopt;
      return pass(graph, gpu.options.passes.builder_options());
    };
  };
  const auto decompose = [&](const Graph& x) { return decompose_attentions(x, gpu, unfused); };
  const auto tidy = [&](const Graph& x) { return simplify(x, gpu.options.passes); };
  Pipeline pipeline = {
      {"decompose_ffts", {}, on_gpu(decompose_ffts)},
      {"quantise_products", {KeepQuantised}, on_gpu(keep_quantised)},
      {"fill_appended_outputs", {FillConcats}, on_gpu(fill_appended_outputs)},
      {"merge_summed_convolutions", {MergeProjections}, on_images(merge_summed_convolutions)},
      {"merge_convolutions", {MergeProjections}, on_images(merge_convolutions)},
      {"pad_channels", {}, on_images(pad_channels)},
      {"fill_concats", {FillConcats}, on_images(fill_concats)},
      {"rolls_as_views", {SimplifyViews}, on_gpu(rolls_as_views)},
      {"lay_out_windows", {}, on_gpu(lay_out_windows)},
      {"lay_out_matmuls", {}, on_gpu(lay_out_matmuls)},
      {"fold_batches_into_rows", {SinkBroadcasts}, on_gpu(fold_batches_into_rows)},
      {"multiply_rows_as_they_lie", {SimplifyViews}, on_gpu(multiply_rows_as_they_lie)},
      {"decompose_attentions", {}, decompose},
      {"avoid_libraries", {}, on_gpu(avoid_libraries)},
      {"lay_out_biases", {FuseKernels}, on_gpu(lay_out_biases)},
      {"add_tile_lists", {}, on_gpu(add_tile_lists)},
      {"add_block_masks", {SkipHiddenKeys}, on_gpu(add_block_masks)},
      {"split_group_norms", {}, on_gpu(split_group_norms)},
      {"simplify", {}, tidy},
      {"pack_weights", {KeepQuantised, PrecomputeWeights}, on_gpu(pack_weights)},
  };
  if (gpu.options.checks_overflow) pipeline.push_back({"expose_overflows", {}, expose_overflows});
  return pipeline;
}

}  // namespace kiln::cuda
