#pragma once

#include "passes/rewriter.h"

/// The rewrites. Each kind has a file of its own.
namespace kiln {

Rules view_rules();
Rules broadcast_rules();
Rules algebra_rules();

// These recognise what is computed, once the rules above have made its spelling canonical.
Rules norm_rules();
Rules gelu_rules();
Rules attention_rules();

Rules bias_rules();

Rules quantiser_rules();
/// For a target that can pool quantised values.
Rules quantised_pooling_rules();

/// Whether a target has a kernel for such a node. Its operands have types, but no values.
using HasKernel = std::function<bool(Value quantised_product)>;
/// Makes quantised matmuls and convolutions of those whose operands are dequantised. Nothing, if
/// the graph has no quantised type.
std::optional<Graph> quantise_products(const Graph& graph, Builder::Options options,
                                       const HasKernel& has_kernel);

enum class WordOrder : uint8_t { ByBlocks, ByColumns };

/// Weight-only quantisation: keeps the quantised weights of float matmuls packed, in an op::Unpack.
Graph pack_quantised_weights(const Graph& graph, Builder::Options options, WordOrder order,
                             const std::function<bool(Value matmul)>& is_wanted);

/// Makes one matmul of those that multiply one input by different weights.
Graph merge_projections(const Graph& graph, Builder::Options options);
/// The same for convolutions of one image through the same windows.
Graph merge_convolutions(const Graph& graph, Builder::Options options);
/// Makes the sum of two widening 1 x 1 convolutions one, of their images' channels side by side.
Graph merge_summed_convolutions(const Graph& graph, Builder::Options options);

/// Moves a 1 x 1 convolution before the upsampling that makes its image, or some of its channels.
Graph upsample_last(const Graph& graph, Builder::Options options);

/// Replaces the Concats of images' channels by Fills, so that each part is made in its place.
Graph fill_concats(const Graph& graph, Builder::Options options);

/// Makes views of the Concats that roll a tensor along an axis.
Rules roll_rules();

/// Whether `output` is an input of open length with something computed after it, as a loop's result
/// grows.
bool appends_to_input(Value output);

/// Makes Fills of those outputs, so that the input is copied without the others' arithmetic.
Graph fill_appended(const Graph& graph, Builder::Options options);

}  // namespace kiln
