#include <charconv>
#include <cstring>

#include "ir/operator_rules.h"
#include "ir/text_form.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/text.h"

namespace kiln {
namespace {

constexpr int kDeepestSize = 64;

template <size_t I = 0>
std::optional<Op> op_named(std::string_view name) {
  if constexpr (I == std::variant_size_v<Op>) {
    const auto function = scalar_op_named(name);
    return function ? std::optional<Op>(op::Elementwise{*function}) : std::nullopt;
  } else {
    using Kind = std::variant_alternative_t<I, Op>;
    return name == Kind::kName ? std::optional<Op>(Kind{}) : op_named<I + 1>(name);
  }
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text), rest_(text) {}

  Graph graph() {
    while (!accept("return")) node();
    graph_.outputs = operands();
    if (accept("") && !rest_.empty()) expected("the end");
    return std::move(graph_);
  }

 private:
  void node() {
    expect("%");
    const std::string label(word());
    expect("=");
    Op op = known(op_named(word()), "an operator");
    const Values inputs = operands();
    for_each_field(op, [&](std::string_view name, auto& value) {
      if constexpr (requires { value.has_value(); }) {
        if (accept(fmt::format("{}=", name))) read(value.emplace());
      } else {
        expect(name);
        expect("=");
        read(value);
      }
    });
    expect(":");
    Type type{known(dtype_named(word()), "an element type"), {}};
    read(type.shape);
    if (rest_.starts_with(" layout=") && accept("layout=")) read(type.layout);
    if (auto* constant = std::get_if<op::Constant>(&op)) constant->value = tensor_of(type);
    values_[label] = graph_.append(op, inputs, type);
    if (!is_well_formed(*values_[label])) expected("a node that keeps its operator's rules");
  }

  Values operands() {
    Values values;
    for (bool more = accept("%"); more; more = accept(",") && accept("%")) {
      const auto found = values_.find(word());
      if (found == values_.end()) expected("an earlier value");
      values.push_back(found->second);
    }
    return values;
  }

  void read(bool& value) {
    value = accept("true");
    if (!value) expect("false");
  }
  void read(Reducer& reducer) { reducer = known(reducer_named(word()), "a reducer"); }
  void read(ScoreStep& step) {
    step.kind = known(score_step_named(word()), "a step of a score_mod");
    if (step.kind == ScoreStep::Add) return;
    expect("(");
    read(step.number);
    expect(")");
  }
  void read(int& value) { value = number<int>(signed_word()); }
  void read(double& value) { value = number<double>(signed_word()); }
  void read(std::string_view& element) { element = signed_word(); }
  // A constant's type comes after its elements, so they wait.
  void read(Tensor&) {
    elements_.reset();
    if (!accept("...")) read(elements_.emplace());
  }

  void read(std::string& text) {
    expect("\"");
    for (; !rest_.starts_with('"'); rest_.remove_prefix(1)) {
      if (rest_.size() < 3) expected("a closing quote");
      unsigned char c = rest_[0];
      if (c == '\\') {
        std::from_chars(&rest_[1], &rest_[1] + 2, c, 16);
        rest_.remove_prefix(2);
      }
      text += static_cast<char>(c);
    }
    expect("\"");
  }

  template <class T>
  void read(std::vector<T>& items) {
    expect("[");
    while (!accept("]")) {
      if (!items.empty()) expect(",");
      read(items.emplace_back());
    }
  }

  void read(Dim& sum) {
    sum = accept("-") ? -term() : term();
    for (bool adds = accept("+"); adds || accept("-"); adds = accept("+")) {
      sum += adds ? term() : -term();
    }
  }

  Dim term() {
    Dim product = factor();
    while (accept("*")) product *= factor();
    return product;
  }

  Dim factor() {
    using Function = Dim (*)(const Dim&, const Dim&);
    static const std::map<std::string_view, Function> functions = {
        {"div", floor_div}, {"mod", remainder}, {"min", minimum}, {"max", maximum}};
    const std::string_view name = word();
    if (name.starts_with('s')) return Dim::size(number<int>(name.substr(1)));
    const bool is_device_size = name.starts_with('d') && !functions.contains(name);
    if (!is_device_size && !functions.contains(name)) return number<int64_t>(name);
    if (++depth_ > kDeepestSize) expected("a size that is less deeply nested");
    Dim left, right;
    expect("(");
    read(left);
    if (!is_device_size) {
      expect(",");
      read(right);
    }
    expect(")");
    --depth_;
    return is_device_size ? Dim::device_size(number<int>(name.substr(1)), left)
                          : functions.at(name)(left, right);
  }

  Tensor tensor_of(const Type& type) {
    const Extents shape = known(static_extents(type.shape), "a fixed shape");
    if (!elements_) {
      Tensor zeros(type.dtype, shape);
      std::memset(zeros.writable_bytes(), 0, zeros.bytes().size());
      return zeros;
    }
    const std::vector<std::string_view>& elements = *elements_;
    if (std::ssize(elements) != count_of(shape)) expected("as many elements as the shape holds");
    if (is_float(type.dtype)) {
      return Tensor::of(type.dtype, shape,
                        mapped(elements, [&](auto x) { return number<double>(x); }));
    }
    return Tensor::of(type.dtype, shape,
                      mapped(elements, [&](auto x) { return number<int64_t>(x); }));
  }

  template <class T>
  T number(std::string_view digits) {
    T value{};
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    if (error != std::errc() || end != digits.end()) expected("a number");
    return value;
  }

  std::string_view word(const char* also = "_") {
    accept("");
    size_t length = 0;
    while (length < rest_.size() &&
           (std::isalnum(rest_[length]) || std::strchr(also, rest_[length]))) {
      ++length;
    }
    const std::string_view result = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return result;
  }
  std::string_view signed_word() { return word("+-."); }

  bool accept(std::string_view token) {
    while (!rest_.empty() && (std::isspace(rest_[0]) || rest_[0] == '#')) {
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find('\n'), rest_.size()) : 1);
    }
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) expected(fmt::format("'{}'", token));
  }

  template <class T>
  T known(const std::optional<T>& value, std::string_view what) {
    if (!value) expected(what);
    return *value;
  }

  [[noreturn]] void expected(std::string_view what) const {
    reject("line {}: expected {}", 1 + std::count(text_.begin(), rest_.begin(), '\n'), what);
  }

  std::string_view text_, rest_;
  int depth_ = 0;
  Graph graph_;
  std::map<std::string, Value, std::less<>> values_;
  std::optional<std::vector<std::string_view>> elements_;
};

}  // namespace

Graph parse_graph(std::string_view text) { return Parser(text).graph(); }

}  // namespace kiln
