// A step of a recurrent layer is a product for each gate, and then a few passes over each
// sequence's row of units.

#include "ir/evaluate_extern.h"
#include "support/algorithm.h"
#include "targets/cpu/elements.h"
#include "targets/cpu/step_builder.h"

namespace kiln::cpu {
namespace {

using Cell = op::Recurrent;
enum RecurrentOperand : uint8_t { Inputs, Weights, Extras, FirstStates, Lengths };

struct PlannedRecurrence {
  Cell cell;
  DType dtype;
  Shape shape;
  plan::Address inputs, extras, first_states, lengths, result, scratch;
  std::vector<PlannedFactors> weights;  ///< For each direction, a matrix to a gate.
};

/// Scratch holds the gates' sums, and these many more rows for each sequence.
constexpr int kOtherRows = 3;

struct GateProducts final : Products {
  const float* states = nullptr;
  Stack weights{};

  FloatRows left(int64_t, Range own, Range terms, float*) const override {
    return {states + own.first * depth + terms.first, depth};
  }
  RowsOf<uint16_t> left_pairs(int64_t, Range own, Range terms, uint16_t* room) const override {
    for (int64_t row = 0; row < own.size(); ++row) {
      vector_kernels().narrow(DType::BF16, states + (own.first + row) * depth + terms.first,
                              reinterpret_cast<char*>(room + row * terms.size()), terms.size());
    }
    return {room, terms.size()};
  }
  Matrix right(int64_t gate) const override { return weights[gate]; }
};

class Direction {
 public:
  Direction(const PlannedRecurrence& p, const TaskFrame& frame, int direction)
      : p_(p),
        cell_(p.cell),
        frame_(frame),
        direction_(direction),
        steps_(frame(p.shape[0]) - p.cell.states()),
        directions_(frame(p.shape[1])),
        batch_(frame(p.shape[2])),
        width_(frame(p.shape[3])),
        outputs_(frame.at<float>(p.scratch)),
        cells_(outputs_ + batch_ * width_),
        spare_(cells_ + batch_ * width_),
        sums_(spare_ + batch_ * width_),
        extras_(sums_ + batch_ * cell_.gates * width_),
        inputs_(extras_ + 3 * width_) {}

  void run() {
    const int64_t plane = batch_ * width_;
    read(p_.extras, direction_ * 3 * width_, extras_, 3 * width_);
    for (int state = 0; state < cell_.states(); ++state)
      read(p_.first_states, (state * directions_ + direction_) * plane, outputs_ + state * plane,
           plane);
    const bool has_two_phases = cell_.gates == 3 && !cell_.is_variant;
    for (int64_t step = 0; step < steps_; ++step) {
      multiply_gates({0, has_two_phases ? 2 : cell_.gates},
                     cell_.quantises_state ? quantised_outputs(step) : outputs_);
      if (has_two_phases) {
        for_each_sequence(step, [&](int64_t item, int64_t) { open_gates(item); });
        multiply_gates({2, 3}, spare_);
      }
      for_each_sequence(step, [&](int64_t item, int64_t time) {
        cell_.gates == 4   ? advance_lstm(item)
        : cell_.gates == 3 ? advance_gru(item)
                           : advance_rnn(item);
        write(time, item, outputs_ + item * width_, 1);
      });
    }
    constexpr float kZero = 0;
    for (int64_t item = 0; item < batch_; ++item) {
      for (int64_t time = length_of(item); time < steps_; ++time) write(time, item, &kZero, 0);
      for (int state = 0; state < cell_.states(); ++state)
        write(steps_ + state, item, outputs_ + state * plane + item * width_, 1);
    }
  }

 private:
  int64_t length_of(int64_t item) const { return frame_.at<int64_t>(p_.lengths)[item]; }

  void read(const plan::Address& from, int64_t first, float* to, int64_t count) const {
    converter(p_.dtype, DType::F32)(frame_.at(from) + first * size_of(p_.dtype), 1, to, 1, count);
  }

  void write(int64_t slot, int64_t item, const float* from, int64_t step) const {
    const int64_t first = ((slot * directions_ + direction_) * batch_ + item) * width_;
    converter(DType::F32, p_.dtype)(from, step, frame_.at(p_.result) + first * size_of(p_.dtype), 1,
                                    width_);
  }

  const float* quantised_outputs(int64_t step) const {
    std::copy_n(outputs_, batch_ * width_, spare_);
    for (int64_t item = 0; item < batch_; ++item) {
      if (step > length_of(item)) std::fill_n(spare_ + item * width_, width_, 0.0F);
    }
    fake_quantise({spare_, spare_ + batch_ * width_});
    return spare_;
  }

  void multiply_gates(Range gates, const float* states) const {
    GateProducts products;
    products.count = gates.size();
    products.rows = batch_;
    products.columns = products.depth = width_;
    products.is_side_by_side = true;
    products.states = states;
    products.weights = p_.weights[direction_].bind(frame_);
    products.weights.first = products.weights[gates.first];
    multiply(products, {{sums_ + gates.first * width_, cell_.gates * width_}}, frame_);
  }

  /// Of those that have not ended, each with its gates' inputs read.
  template <class Body>
  void for_each_sequence(int64_t step, const Body& body) const {
    for (int64_t item = 0; item < batch_; ++item) {
      if (step >= length_of(item)) continue;
      const int64_t time =
          cell_.reverses && direction_ == directions_ - 1 ? length_of(item) - 1 - step : step;
      read(p_.inputs, ((direction_ * steps_ + time) * batch_ + item) * cell_.gates * width_,
           inputs_, cell_.gates * width_);
      body(item, time);
    }
  }

  /// Sets each unit of `to` to an activation of `value(unit)`.
  template <class Function>
  void activate(int which, float* to, const Function& value, bool clips = true) const {
    const size_t number = direction_ * std::max(cell_.gates - 1, 1) + which;
    const float limit = clips && cell_.clip > 0 ? static_cast<float>(cell_.clip) : HUGE_VALF;
    for (int64_t i = 0; i < width_; ++i) to[i] = std::clamp(value(i), -limit, limit);
    const int kind = cell_.activations[number];
    if (kind == Cell::Sigmoid || kind == Cell::Tanh) {
      const Grid row{to, 0, true};
      return vector_kernels().function(kind == Cell::Tanh ? ScalarOp::Tanh : ScalarOp::Sigmoid)(
          row, {row}, {1, width_});
    }
    for (int64_t i = 0; i < width_; ++i)
      to[i] =
          static_cast<float>(activation(kind, to[i], cell_.alphas[number], cell_.betas[number]));
  }

  float* gate(int64_t item, int number) const {
    return sums_ + (item * cell_.gates + number) * width_;
  }
  float total(int64_t item, int number, int64_t i) const {
    return gate(item, number)[i] + inputs_[number * width_ + i];
  }

  void advance_rnn(int64_t item) const {
    activate(0, outputs_ + item * width_, [&](int64_t i) { return total(item, 0, i); });
  }

  /// A GRU's update and reset gates, and the output that the second lets through.
  void open_gates(int64_t item) const {
    for (const int number : {0, 1})
      activate(0, gate(item, number), [&](int64_t i) { return total(item, number, i); });
    for (int64_t i = 0; i < width_; ++i)
      spare_[item * width_ + i] = gate(item, 1)[i] * outputs_[item * width_ + i];
  }

  void advance_gru(int64_t item) const {
    if (cell_.is_variant) open_gates(item);
    float *update = gate(item, 0), *reset = gate(item, 1), *fresh = gate(item, 2),
          *output = outputs_ + item * width_;
    activate(1, fresh, [&](int64_t i) {
      return inputs_[2 * width_ + i] + (cell_.is_variant ? reset[i] : 1) * (fresh[i] + extras_[i]);
    });
    for (int64_t i = 0; i < width_; ++i)
      output[i] = (1 - update[i]) * fresh[i] + update[i] * output[i];
  }

  void advance_lstm(int64_t item) const {
    float *input = gate(item, 0), *forget = gate(item, 2), *fresh = gate(item, 3),
          *cell = cells_ + item * width_;
    const auto peek = [&](int number) {
      activate(0, gate(item, number), [&](int64_t i) {
        return total(item, number, i) + extras_[number * width_ + i] * cell[i];
      });
    };
    peek(0);
    peek(2);
    activate(1, fresh, [&](int64_t i) { return total(item, 3, i); });
    for (int64_t i = 0; i < width_; ++i)
      cell[i] = (cell_.is_variant ? 1 - input[i] : forget[i]) * cell[i] + input[i] * fresh[i];
    peek(1);
    activate(2, fresh, [&](int64_t i) { return cell[i]; }, false);
    for (int64_t i = 0; i < width_; ++i) outputs_[item * width_ + i] = gate(item, 1)[i] * fresh[i];
  }

  const PlannedRecurrence& p_;
  const Cell& cell_;
  const TaskFrame& frame_;
  int64_t direction_, steps_, directions_, batch_, width_;
  float *outputs_, *cells_, *spare_, *sums_, *extras_, *inputs_;
};

}  // namespace

Task lower_recurrent(TaskBuilder& b, const Anchor& anchor) {
  const Value node = anchor.node;
  const Cell& cell = *node->as<Cell>();
  const Dim batch = node->dim(2), width = node->dim(3), gate = width * width;
  const auto read = [&](RecurrentOperand operand) { return b.read(anchor.operands[operand].base); };
  PlannedRecurrence planned{
      cell,
      node->dtype(),
      node->shape(),
      read(Inputs),
      read(Extras),
      read(FirstStates),
      read(Lengths),
      b.write(node),
      b.scratch((batch * (kOtherRows + cell.gates) + 3 + cell.gates) * width * sizeof(float))};
  for (int64_t direction = 0; direction < node->dim(1).offset(); ++direction)
    planned.weights.push_back(b.read_factors(
        {{anchor.operands[Weights].base, direction * cell.gates * gate, {gate, 1, width}},
         cell.gates,
         width,
         width}));
  b.step.flops = 2 * node->inputs[Inputs]->type.count() * width;
  return [planned](const TaskFrame& frame) {
    for (int direction = 0; direction < std::ssize(planned.weights); ++direction)
      Direction(planned, frame, direction).run();
  };
}

}  // namespace kiln::cpu
