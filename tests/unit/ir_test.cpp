#include <cmath>

#include "ir/text_form.h"
#include "support/narrow_float.h"
#include "unit/fixtures.h"

namespace kiln {
namespace {

TEST(TextForm, EveryModelParsesBack) {
  for (const std::string& name : model_cases()) {
    const Graph imported = import_case(name);
    for (const std::string& text :
         {to_text(imported), to_text(optimise(imported, {}, DType::F16))}) {
      EXPECT_EQ(to_text(parse_graph(text)), text) << name;
    }
  }
}

TEST(TextForm, AMistakeNamesItsLine) {
  EXPECT_THAT(
      [] {
        parse_graph("%x = input name=\"x\" : float32[]\n%y = frobnicate %x : float32[]\nreturn %y");
      },
      throws_with("line 2: expected an operator"));
}

TEST(Verifier, RefusesIllFormedNodes) {
  for (const char* line :
       {"add %x, %x : float32[s0, 5]", "add %x, %x : float16[s0, 4]",
        "transpose %x order=[0, 0] : float32[s0, s0]", "reduce %x by=sum axes=[2] : float32[s0, 4]",
        "matmul %x, %x : float32[s0, 4]", "broadcast %x : float32[s0, 8]",
        "concat %x, %x axis=0 : float32[s0, 4]", "both %x, %x : float32[s0, 4]"}) {
    const std::string text =
        fmt::format("%x = input name=\"x\" : float32[s0, 4]\n%y = {}\nreturn %y", line);
    EXPECT_THAT([&] { parse_graph(text); }, throws_with("line 2: expected a node that")) << line;
  }
  Graph graph;
  graph.append(op::Reshape{}, {}, {DType::F32, {4}});
  EXPECT_THAT([&] { verify(graph); }, throws_with<std::logic_error>("ill-formed"));
}

template <class Narrow>
void expect_exact_rounding(uint16_t infinity) {
  const auto value_of = [](int bits) {
    return static_cast<double>(std::bit_cast<Narrow>(static_cast<uint16_t>(bits)));
  };
  for (int bits = 0; bits + 1 < infinity; ++bits) {
    const double low = value_of(bits), tie = (low + value_of(bits + 1)) / 2;
    ASSERT_EQ(Narrow(-low).bits, bits | 0x8000);
    ASSERT_EQ(Narrow(tie).bits, bits + bits % 2);
    ASSERT_EQ(Narrow(std::nextafter(tie, 0)).bits, bits);
    ASSERT_EQ(Narrow(std::nextafter(tie, HUGE_VAL)).bits, bits + 1);
  }
  EXPECT_EQ(Narrow(1e39).bits, infinity);
  EXPECT_TRUE(std::isnan(static_cast<double>(Narrow(NAN))));
}

TEST(NarrowFloat, RoundsToNearestEven) {
  EXPECT_EQ(Float16(1).bits, 0x3c00);
  EXPECT_EQ(BFloat16(1).bits, 0x3f80);
  expect_exact_rounding<Float16>(0x7c00);
  expect_exact_rounding<BFloat16>(0x7f80);
}

}  // namespace
}  // namespace kiln
