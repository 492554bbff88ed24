// Prints where CuTe's atoms keep each operand of SM120's block-scaled MMAs, for fragments.cpp. It needs the headers of
// CUTLASS and of the CUDA toolkit, but no GPU.
//
// A line is: type operand lane word bit index k. `index` is the row for A, SFA and C, and the column for B and SFB.
// `k` is the first one that a scale covers, and for C it is the column.
#include <cstdio>
#include <cute/tensor.hpp>

namespace {

// A layout maps (lane, value) to index + extent * k. One stored scale stands for kSpan of its values.
template <class Bits, int kSpan = 1, class Layout>
void print_operand(const char* type, const char* operand, Layout layout, int extent) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(layout) / kSpan; ++value) {
      auto words = cute::make_tensor<uint32_t>(cute::Int<4>{});
      cute::clear(words);
      cute::recast<Bits>(words)(value) = Bits(1);
      int word = 0;
      while (words(word) == 0) ++word;
      const int offset = layout(lane, value * kSpan), bit = __builtin_ctz(words(word));
      std::printf("%s %s %d %d %d %d %d\n", type, operand, lane, word, bit, offset % extent, offset / extent);
    }
  }
}

template <class Atom>
void print_atom(const char* type) {
  using Traits = cute::MMA_Traits<Atom>;
  print_operand<typename Traits::ValTypeA>(type, "A", typename Traits::ALayout{}, 16);
  print_operand<typename Traits::ValTypeB>(type, "B", typename Traits::BLayout{}, 8);
  print_operand<uint32_t>(type, "C", typename Traits::CLayout{}, 16);
  print_operand<uint8_t, Traits::SFVecSize>(type, "SFA", typename Traits::SFALayout{}, 16);
  print_operand<uint8_t, Traits::SFVecSize>(type, "SFB", typename Traits::SFBLayout{}, 8);
}

}  // namespace

int main() {
  using namespace cute;
  using namespace cute::SM120::BLOCKSCALED;
  print_atom<SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue4m3_t, 16>>("nvfp4");
  print_atom<SM120_16x8x64_TN_VS<float_e2m1_t, float_e2m1_t, float, float_ue8m0_t, 32>>("mxfp4");
  print_atom<SM120_16x8x32_TN_VS<float_e4m3_t, float_e4m3_t, float, float_ue8m0_t, 32>>("mxfp8");
}
