// A 1 x 1 convolution mixes the channels of each pixel, and a Resize mixes the pixels of each
// channel, so their order is free. Before an upsampling, the convolution has fewer pixels to do.

#include <map>
#include <numeric>

#include "passes/match.h"
#include "passes/rules.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

bool is_alike_in_all_channels(Value x) {
  return x->is<op::Broadcast>() && x->inputs[0]->dim(-1) == 1;
}

bool gathers_pixels(Value x) {
  const auto* gather = x->as<op::Gather>();
  return gather && x->inputs[0]->rank() == x->rank() && gather->sources.back() == x->rank() - 1 &&
         x->inputs[0]->dim(-1) == x->dim(-1) &&
         std::ranges::count(gather->sources, x->rank() - 1) == 1 &&
         std::all_of(x->inputs.begin() + 1, x->inputs.end(), is_alike_in_all_channels);
}

/// For each node that is a weighted sum of gathered pixels, the one image that those come from.
Values find_resized_images(const Graph& graph) {
  Values images(graph.size());
  for (const Value x : graph.nodes()) {
    const auto image_of = [&](int operand) { return images[x->inputs[operand]->id]; };
    if (gathers_pixels(x)) images[x->id] = image_of(0) ? image_of(0) : x->inputs[0];
    if (x->applies(Mul) && is_alike_in_all_channels(x->inputs[1])) images[x->id] = image_of(0);
    if (x->applies(Add) && image_of(0) == image_of(1)) images[x->id] = image_of(0);
  }
  return images;
}

Type with_channels(Value x, const Dim& channels) {
  return {x->dtype(), joined(sublist(x->shape(), 0, x->rank() - 1), {channels})};
}

/// Does to `image` with other channels what was done to make `x` of `original`.
Value resized_alike(Rewriter& b, Value x, Value original, Value image) {
  std::map<Value, Value> made = {{original, image}};
  const std::function<Value(Value)> remake = [&](Value old) {
    if (made.contains(old)) return made.at(old);
    const Type type = with_channels(old, image->dim(-1));
    if (is_alike_in_all_channels(old)) return b.broadcast(b[old->inputs[0]], type.shape);
    const Values operands = mapped(old->inputs, remake);
    add_origins(b.origins, old->origins);
    return made[old] = b.add(old->op, operands, type);
  };
  return remake(x);
}

/// The image must at least double. The Resize will work on the result's channels, which may be
/// more, so the part must have as many, or enough for the convolution to cost more than that.
bool is_worth_moving(Value part, Value image, Value conv) {
  constexpr int kUsualSize = 256, kEnoughChannels = 32;
  const auto count_of = [](Value x) { return x->type.count().with_every_symbol_at(kUsualSize); };
  return count_of(image) <= count_of(part) / 2 &&
         is_nonnegative(part->dim(-1) - minimum(conv->dim(-1), kEnoughChannels));
}

}  // namespace

Graph upsample_last(const Graph& graph, Builder::Options options) {
  const std::vector<bool> is_static = find_static_nodes(graph);
  const std::vector<int> uses = graph.use_counts();
  const Values images = find_resized_images(graph);
  return Rewriter::rebuild(graph, options, [&](Rewriter& b, Value conv) {
    if (!takes_each_pixel_alone(conv) || conv->dtype() != DType::F32 ||
        !is_static[conv->inputs[1]->id] || uses[conv->inputs[0]->id] != 1)
      return b.copy(conv);
    const Value input = conv->inputs[0];
    const int last = conv->rank() - 1;
    const auto* concat = input->as<op::Concat>();
    const Values parts = concat && concat->axis == last ? input->inputs : Values{input};
    const auto is_moved = [&](Value part) {
      return images[part->id] && uses[part->id] == 1 &&
             is_worth_moving(part, images[part->id], conv);
    };
    if (std::ranges::none_of(parts, is_moved)) return b.copy(conv);

    const Values bias =
        mapped(sublist(conv->inputs, 2, conv->inputs.size()), [&](Value x) { return b[x]; });
    Values terms, others, their_weights;
    Dim first;
    for (const Value part : parts) {
      const Value weights = b.slice(b[conv->inputs[1]], last - 1, first, part->dim(-1));
      first += part->dim(-1);
      if (!is_moved(part)) {
        others.push_back(b[part]);
        their_weights.push_back(weights);
        continue;
      }
      const Value image = images[part->id],
                  small = b.add(conv->op, {b[image], weights}, with_channels(image, conv->dim(-1)));
      terms.push_back(resized_alike(b, part, image, small));
    }
    if (others.empty()) {
      terms = joined(terms, bias);
    } else {
      const Values operands = {b.concat(others, last), b.concat(their_weights, last - 1)};
      terms.push_back(b.add(conv->op, joined(operands, bias), conv->type));
    }
    return std::accumulate(terms.begin() + 1, terms.end(), terms[0],
                           [&](Value sum, Value term) { return b.apply(Add, {sum, term}); });
  });
}

}  // namespace kiln
